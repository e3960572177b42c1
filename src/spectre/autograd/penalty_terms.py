"""The penalty's gradient and Hessian on the support, as tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from spectre.autograd.group_norms import compute_group_norms


class Coupling(NamedTuple):
    """The term `−c cᵀ` of the Hessian for each group, where `c` is its part of `values`."""

    values: Tensor
    """(k, s)"""
    labels: Tensor
    """(k, s): the group of each coefficient."""


class GroupNormTerms(NamedTuple):
    """`Σ_g weight_g ‖(scales * w)_g‖₂`. The tensors are (s,)."""

    weights: Tensor
    scales: Tensor
    labels: Tensor
    is_joint: bool


class PenaltyTerms(NamedTuple):
    """The penalty of s features, including alpha."""

    l1_weights: Tensor
    l2_weights: Tensor
    norms: GroupNormTerms | None = None

    def compute_derivatives(self, coef: Tensor) -> tuple[Tensor, Tensor, Coupling | None]:
        """Return the gradient (k, s), and the constant Hessian: its diagonal and coupling."""
        ridge, coupling = self.l2_weights.expand_as(coef), None
        if self.norms is not None:
            # The Hessian of `‖w‖` is `(I − w wᵀ / ‖w‖²) / ‖w‖`.
            weights, scales, labels, is_joint = self.norms
            norms = compute_group_norms(scales * coef, labels, is_joint)[:, labels]
            norms = torch.where(norms > 0, norms, torch.inf)
            ridge = ridge + weights / norms * scales**2
            values = (weights / norms).sqrt() * scales**2 * coef / norms
            offsets = torch.arange(len(coef), device=coef.device)[:, None] * (not is_joint)
            unique_labels = torch.unique(labels + offsets * len(labels), return_inverse=True)[1]
            coupling = Coupling(values.detach(), unique_labels)
        return self.l1_weights * coef.detach().sign() + ridge * coef, ridge.detach(), coupling
