"""Hyper-parameter search on Optuna, with each trial in a fresh interpreter."""
