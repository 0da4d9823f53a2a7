"""Checking a request against the signature that it asks for, and casting and padding it."""
