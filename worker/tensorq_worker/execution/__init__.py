"""Starting a batch, running its step, and settling its requests."""
