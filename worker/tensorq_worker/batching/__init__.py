"""Deciding which requests share the next step, and when it begins."""
