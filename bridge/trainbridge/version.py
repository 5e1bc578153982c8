"""The one place that states the version. Both builds stamp it into the jar."""

__version__ = "0.1.0"
