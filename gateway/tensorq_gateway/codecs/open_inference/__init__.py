"""The messages of the Open Inference Protocol, which Triton and KServe speak."""
