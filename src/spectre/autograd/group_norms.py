"""The differentiable norms of groups of coefficients."""

import torch
from torch import Tensor


def compute_group_norms(values: Tensor, labels: Tensor, is_joint: bool) -> Tensor:
    """Return the norms (k or 1, s) of `values` (k, s), indexed by the `labels` (s,), each below s.

    The norm of a zero group has the subgradient 0.
    """
    # Squares would underflow in a narrower type, for coefficients that it represents well.
    squares = values.double().square()
    if is_joint:
        squares = squares.sum(dim=0, keepdim=True)
    squares = torch.zeros_like(squares).index_add(1, labels, squares)
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1.0).sqrt().masked_fill(is_zero, 0.0)
