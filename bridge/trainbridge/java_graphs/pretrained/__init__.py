"""Hugging Face models as blocks in Java."""
