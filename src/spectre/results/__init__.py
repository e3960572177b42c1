"""The result classes, with their predictions, plots and file format."""
