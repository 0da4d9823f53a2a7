"""The `tensorq` command: it parses, calls and prints. Internal: only the command is public."""
