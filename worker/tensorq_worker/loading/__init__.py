"""Finding a model's versions, loading them, and warming them up."""
