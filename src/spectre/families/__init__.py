"""Loss functions, each with its link."""
