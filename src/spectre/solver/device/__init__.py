"""The solver for an accelerator, on tensors of shape (folds, tasks, outputs, features)."""
