"""The epoch loop, and what watches, interrupts and resumes it."""
