"""Model selection: cross-validation and stability selection."""
