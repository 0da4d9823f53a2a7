"""Tensors and signatures, and how they are written as bytes. Nothing here knows Redis."""
