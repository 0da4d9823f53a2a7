"""The worker's settings, from flags, variables and tensorq.toml."""
