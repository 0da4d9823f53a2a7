"""The garbage collector, in a process that holds TensorFlow."""

import gc


def settle_heap() -> None:
    """Free retired graphs, which are cycles, and spare later collections TensorFlow's objects."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)  # A batch allocates thousands of objects, and leaves no cycles.
