"""Checkpoints: the state in them, their files, and the thread that writes them."""
