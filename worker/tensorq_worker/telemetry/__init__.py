"""What a worker reports: its log, its counters and its metrics."""
