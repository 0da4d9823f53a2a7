"""The worker as a whole: claiming requests, its threads, and its start and stop."""
