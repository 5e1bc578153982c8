"""Checkpoints: the file, what goes into it, and a folder of them."""
