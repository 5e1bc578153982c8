"""Every Python that the tests start runs this first."""

import gc

# Collecting takes a third of the time of importing PyTorch, and finds nothing.
gc.set_threshold(200_000)
