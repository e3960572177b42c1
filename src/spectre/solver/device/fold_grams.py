"""The Gram matrices of several folds, for the cost of one if the folds partition the rows."""

import numpy as np
lazy import torch

from spectre.matrix.device_storage import RowStorage, TensorBlock, copy_to_device
from spectre.runtime.threads import split_range
from spectre.runtime.types import FloatArray
from spectre.solver.device.loss import Tensor

# Only the lower triangle of panels of about this width is multiplied, which saves up to half.
_PANEL_WIDTH = 384


def compute_fold_grams(
    storage: RowStorage, origin: Tensor, shifts: Tensor, fold_weights: list[FloatArray | None]
) -> Tensor:
    """Return (F, s + 1, s + 1) for the features less `origin + shifts`, and the intercept."""
    row_count, size = storage.shape
    weights = np.array([np.ones(row_count) if row is None else row for row in fold_weights])
    set_weights, factors = _split_into_row_sets(weights)
    sums = origin.new_zeros((len(set_weights), size, size))
    panels = split_range(size, size // _PANEL_WIDTH)
    for rows, block in storage.iterate_blocks(origin, 0):
        assert isinstance(block, TensorBlock)
        for total, row_weights in zip(sums, set_weights[:, rows], strict=True):
            values, indices = block.values, row_weights.nonzero()[0]
            if len(indices) < len(row_weights):
                values = values[copy_to_device(indices, origin.device)]
            if (row_weights[indices] != 1).any():
                values = values * copy_to_device(np.sqrt(row_weights[indices, None]), origin.device)
            for panel in panels:
                total[panel, : panel.stop] += values[:, panel].T @ values[:, : panel.stop]
    factors = copy_to_device(factors / weights.sum(axis=1, keepdims=True), origin.device)
    lower = torch.tensordot(factors, sums, dims=1).sub_(shifts[:, :, None] * shifts[:, None])
    grams = torch.nn.functional.pad(lower.tril() + lower.tril(-1).mT, (0, 1, 0, 1))
    grams[:, -1, -1] = 1.0
    return grams


def _split_into_row_sets(weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return weights (R, n) and factors (F, R) whose product is `weights` (F, n).

    The R sets are disjoint if the rows belong to few combinations of folds, at equal weights.
    """
    base, is_used = weights.max(axis=0), weights > 0
    if len(weights) > 1 and (weights == base * is_used).all():
        codes = (1 << np.arange(len(weights))) @ is_used
        _, first_rows, set_indices = np.unique(codes, return_index=True, return_inverse=True)
        if len(first_rows) <= len(weights) + 1:
            is_in_set = set_indices == np.arange(len(first_rows))[:, None]
            return base * is_in_set, is_used[:, first_rows].astype(float)
    return weights, np.eye(len(weights))
