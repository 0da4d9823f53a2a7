"""A model's queue in Redis: its keys and scripts, the client's side and the worker's."""
