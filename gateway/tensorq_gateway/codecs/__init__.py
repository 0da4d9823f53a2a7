"""Each protocol's messages, to arrays and back. Nothing here does I/O."""
