"""Real processes and servers under faults. They write a history, and a pure checker judges it."""
