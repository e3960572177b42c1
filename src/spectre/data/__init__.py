"""Data sources: arrays, moments, streams and ranks, and their folds."""
