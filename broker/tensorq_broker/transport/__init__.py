"""Reaching Redis: its address, its topology, and one command at a time."""
