"""The penalty of a batch of fits, as tensor operations. `penalties/` has its compiled form."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
lazy import torch

from spectre.matrix.device_storage import copy_to_device
from spectre.penalties.base import Penalty
from spectre.penalties.bounds import expand_bounds
from spectre.runtime.types import FloatArray
from spectre.solver.device.loss import Tensor, append_intercept, find_fit_maxima, sum_fits

# Bisection needs this many iterations for the digits of float64.
_BISECTION_COUNT = 55
_FEATURE_FIELDS = "l1_weights", "norm_scales", "l2_weights", "lower", "upper", "column_norms"


class PenaltyGap(NamedTuple):
    """The fields of `GapTerms` for each fit, without the unpenalized coefficients."""

    value: Tensor
    dual_scale: Tensor
    scaled_gap: Tensor
    unscaled_gap: Tensor
    violations: Tensor
    """(F, A, k, s + 1): each coefficient's violation of the KKT conditions, with those too."""


def _divide_safely(values: Tensor, divisors: Tensor) -> Tensor:
    """Return `values / divisors`, and 0 where a divisor is 0."""
    return torch.where(divisors > 0, values / divisors, 0.0)


@dataclass(frozen=True)
class BatchPenalty:
    """The first six fields are (F, 1, 1, s + 1), with the weights of `NormTerms` at `alpha = 1`."""

    l1_weights: Tensor
    norm_scales: Tensor
    l2_weights: Tensor
    lower: Tensor
    upper: Tensor
    column_norms: Tensor
    alphas: Tensor
    """(1, A, 1, 1)"""
    labels: Tensor | None
    """(s + 1,): each feature's group, or None for the elastic net."""
    is_joint: bool
    has_finite_bounds: bool
    """Whether any bound is neither zero nor infinite."""

    @classmethod
    def from_penalties(
        cls,
        penalties: list[Penalty],
        x_squared_norms: list[FloatArray],
        fits_intercept: bool,
        device: Any,
    ) -> Self:
        """Stack the penalties of the folds, and exclude their constant features."""
        table = np.zeros((6, len(penalties), 1, 1, len(x_squared_norms[0]) + 1))
        for rows, penalty, squares in zip(
            table.swapaxes(0, 1), penalties, x_squared_norms, strict=True
        ):
            l1_weights, norm_scales, labels = penalty.split_l1_term()
            bounds = np.where(squares > 0, expand_bounds(penalty.bounds, len(squares)).T, 0.0)
            rows[:, 0, 0, :-1] = l1_weights, norm_scales, penalty.l2_weights, *bounds, squares**0.5
            rows[3:, 0, 0, -1] = (-np.inf, np.inf, 1.0) if fits_intercept else (0.0, 0.0, 1.0)
        return cls(
            **dict(zip(_FEATURE_FIELDS, copy_to_device(table, device), strict=True)),
            alphas=copy_to_device(np.ones((1, 1, 1, 1)), device),
            labels=None
            if penalty.is_separable
            else copy_to_device(np.append(labels, len(labels)), device),
            is_joint=penalty.couples_outputs,
            has_finite_bounds=bool((np.isfinite(table[3:5]) & (table[3:5] != 0)).any()),
        )

    def select_tasks(self, tasks: Tensor) -> Self:
        return replace(self, alphas=self.alphas[:, tasks])

    def select_features(self, features: Tensor) -> Self:
        columns = append_intercept(features, self.lower.shape[3] - 1)
        fields = {name: getattr(self, name)[..., columns] for name in _FEATURE_FIELDS}
        if self.labels is not None:
            fields["labels"] = torch.unique(self.labels[columns], return_inverse=True)[1]
        return replace(self, **fields)

    @cached_property
    def is_allowed(self) -> Tensor:
        return self.lower < self.upper

    @cached_property
    def is_penalized(self) -> Tensor:
        return self.l1_weights + self.norm_scales + self.l2_weights > 0

    @cached_property
    def _l1(self) -> Tensor:
        return self.alphas * self.l1_weights

    @cached_property
    def _l2(self) -> Tensor:
        return self.alphas * self.l2_weights

    @cached_property
    def _inverse_scales(self) -> Tensor:
        return _divide_safely(self.is_allowed, self.norm_scales)

    def sum_groups(self, values: Tensor) -> Tensor:
        """Return the sum over each coefficient's group, broadcastable to `values`."""
        if self.labels is None:
            return values
        values = values.sum(dim=2, keepdim=True) if self.is_joint else values
        return torch.zeros_like(values).index_add_(3, self.labels, values)[..., self.labels]

    def _compute_norms(self, values: Tensor) -> Tensor:
        return self.sum_groups(values * values).sqrt()

    def compute_value(self, coef: Tensor) -> Tensor:
        magnitudes = coef.abs()
        value = sum_fits(magnitudes * torch.addcmul(self._l1, self._l2, magnitudes, value=0.5))
        if self.labels is None:
            return value
        scaled = self.norm_scales * coef
        return value + self.alphas * sum_fits(
            _divide_safely(scaled**2, self._compute_norms(scaled))
        )

    def pool_curvatures(self, curvatures: Tensor) -> Tensor:
        """Return positive `curvatures` that are, in each group, a multiple of `norm_scales²`."""
        curvatures = torch.where(self.is_allowed, curvatures, 0.0)
        if self.labels is not None:
            counts = self.sum_groups(self.is_allowed.expand_as(curvatures).double())
            means = _divide_safely(self.sum_groups(curvatures * self._inverse_scales**2), counts)
            curvatures = torch.where(self.norm_scales > 0, means * self.norm_scales**2, curvatures)
        return torch.where(curvatures > 0, curvatures, 1.0)

    def clip_coef(self, coef: Tensor) -> Tensor:
        return coef.clamp(self.lower, self.upper)

    def apply_prox(self, linear: Tensor, curvatures: Tensor) -> Tensor:
        """Return the minimizer of `Σ curvatures w² / 2 − linear w` plus the penalty."""
        excess, divisors = linear - linear.clamp(-self._l1, self._l1), curvatures + self._l2
        if self.labels is None:
            return self.clip_coef(excess / divisors)
        excess = self._project_at_zero(excess)
        norms = self._compute_norms(excess * self._inverse_scales)
        factors = torch.where(self.norm_scales > 0, (1 - self.alphas / norms).clamp(min=0), 1.0)
        coef = excess / divisors
        if self.has_finite_bounds:
            # The factor solves `(1 − factor) ‖divisors × w / norm_scales‖ = alpha × factor`.
            low, high, weights = 0 * factors, factors, divisors * self._inverse_scales
            for _ in range(_BISECTION_COUNT):
                middle = (low + high) / 2
                norms = self._compute_norms(weights * self.clip_coef(middle * coef))
                is_low = (1 - middle) * norms > self.alphas * middle
                low, high = torch.where(is_low, middle, low), torch.where(is_low, high, middle)
            factors = torch.where(self.norm_scales > 0, high, 1.0)
        return self.clip_coef(factors * coef)

    def _project_at_zero(self, gradient: Tensor) -> Tensor:
        return gradient * torch.where(gradient > 0, self.upper > 0, self.lower < 0)

    def compute_scores(self, negative_gradient: Tensor) -> Tensor:
        """Return values that exceed 1 where a coefficient or its group would leave zero."""
        magnitudes = self._project_at_zero(negative_gradient).abs()
        if self.labels is None:
            return _divide_safely(magnitudes, self._l1)
        excess = (magnitudes - self._l1).clamp(min=0) * self._inverse_scales
        return self._compute_norms(excess) / self.alphas

    def compute_derivatives(self, coef: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradient, the Hessian's diagonal, and where the penalty is differentiable."""
        ridge, is_smooth = self._l2, (coef != 0) | (self.l1_weights == 0)
        if self.labels is not None:
            norms = self._compute_norms(self.norm_scales * coef)
            ridge = ridge + self.alphas * _divide_safely(self.norm_scales**2, norms)
            is_smooth &= (norms > 0) | (self.norm_scales == 0)
        is_smooth &= (self.lower < coef) & (coef < self.upper)
        return self._l1 * coef.sign() + ridge * coef, ridge.expand_as(coef), is_smooth

    def compute_coupling(self, coef: Tensor) -> Tensor:
        """Return the rest of the Hessian, (F, A, k (s + 1), k (s + 1)): `−c cᵀ` for each group."""
        assert self.labels is not None
        norms = self._compute_norms(self.norm_scales * coef)
        values = _divide_safely(self.norm_scales**2 * coef, norms)
        values = (values * _divide_safely(self.alphas, norms).sqrt()).flatten(2)
        offsets = torch.arange(coef.shape[2], device=coef.device)[:, None] * (not self.is_joint)
        labels = (self.labels + offsets * len(self.labels)).flatten()
        return -values[..., None] * values[..., None, :] * (labels == labels[:, None])

    def find_aligned_coef(self, coef: Tensor, reference: Tensor) -> Tensor:
        """See `Penalty.find_aligned_coef`."""
        products = coef * reference
        is_aligned = (products > 0) | (self.l1_weights == 0)
        if self.labels is None:
            return is_aligned
        is_group_aligned = self.sum_groups(self.norm_scales**2 * products) > 0
        return is_aligned & (is_group_aligned | (self.norm_scales == 0))

    def compute_gap(self, coef: Tensor, gradient: Tensor, tolerances: Tensor) -> PenaltyGap:
        """Evaluate `kernels.compute_gap_terms`, where `gradient` has errors up to `tolerances`."""
        subgradient = self.compute_derivatives(coef)[0]
        gradient = torch.where(coef >= self.upper, torch.minimum(gradient, subgradient), gradient)
        gradient = torch.where(coef <= self.lower, torch.maximum(gradient, subgradient), gradient)
        magnitudes = gradient.abs()
        excess = (magnitudes - self._l1).clamp(min=0)
        violations = torch.where(coef == 0, excess, (gradient - subgradient).abs())
        resolved = (excess - tolerances).clamp(min=0) * self.is_penalized
        if self.labels is None:
            scales = torch.where(resolved > 0, self._l1 / (self._l1 + resolved), 1.0)
        else:
            norms = self._compute_norms(resolved * self._inverse_scales)
            scales = (self.alphas / norms).clamp(max=1)
            resolved = resolved * (1 - scales)
            is_zero = (self.sum_groups(coef.abs()) == 0) & (self.norm_scales > 0)
            norms = self._compute_norms(excess * self._inverse_scales)
            violations = torch.where(
                is_zero, excess * (1 - self.alphas / norms).clamp(min=0), violations
            )
        dual_scale, value = -find_fit_maxima(-scales), self.compute_value(coef)
        inner_product = sum_fits(gradient * coef * self.is_penalized)
        conjugate = sum_fits(torch.where(resolved > 0, resolved**2 / (2 * self._l2), 0.0))
        return PenaltyGap(
            value,
            dual_scale,
            (value - dual_scale * inner_product).abs(),
            (value - inner_product + conjugate).abs(),
            violations,
        )
