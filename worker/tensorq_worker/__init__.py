"""Batching and the worker's loop. Internal: the public interface is the `tensorq` command."""
