"""Finding a count's floor, as in ``max(count, 10)``. Under it, the count looks like a constant."""
