"""TensorFlow Serving's and Triton's protocols, in front of the SDK."""
