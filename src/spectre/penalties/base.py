"""The interface of a penalty."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from spectre.penalties.bounds import (
    clip_to_bounds,
    compute_sign_bounds,
    expand_bounds,
    select_bounds,
)
from spectre.penalties.kernels import GRADIENT_ROUNDOFF, GapTerms, PenaltyArrays
from spectre.runtime.types import BoolArray, FloatArray, IndexArray


class NormTerms(NamedTuple):
    """The L1 term as `Σⱼ l1_weightsⱼ |wⱼ| + Σ_g ‖(norm_scales * w)_g‖₂`. Each field is (p,)."""

    l1_weights: FloatArray
    norm_scales: FloatArray
    labels: IndexArray
    """The group of each feature, from 0 to less than p."""


@dataclass(frozen=True)
class Penalty(ABC):
    """`alpha Σⱼ l1ⱼ |wⱼ| + l2ⱼ wⱼ² / 2` within bounds. A subclass may group the L1 term."""

    l1_weights: FloatArray
    """(p,)"""
    l2_weights: FloatArray
    """(p,)"""
    bounds: FloatArray
    """(p, 2), both 0 for an excluded feature; or `UNBOUNDED`."""
    is_separable: ClassVar[bool]
    """Whether each coefficient is its own group."""

    @property
    def couples_outputs(self) -> bool:
        """Whether a group spans several outputs, so that they must be solved together."""
        return False

    def get_mean_group_size(self, output_count: int) -> float:
        """Return the number of coefficients in a typical norm."""
        return 1.0

    @abstractmethod
    def split_l1_term(self) -> NormTerms: ...

    @abstractmethod
    def compute_value(self, coef: FloatArray) -> FloatArray:
        """Return the penalty (...) of `coef` (..., k, p) at `alpha = 1`, ignoring the bounds."""

    @abstractmethod
    def compute_dual_norms(self, negative_gradient: FloatArray) -> FloatArray:
        """Return the L1 weight at which each feature's group would leave zero, (k or 1, p).

        A group of one coefficient keeps its sign, so that it can be extrapolated along a path.
        """

    @abstractmethod
    def pool_within_groups(self, values: FloatArray) -> FloatArray:
        """Return the root mean square over each feature's group, of `values` (p,) in its units."""

    @abstractmethod
    def expand_to_groups(self, mask: BoolArray) -> BoolArray:
        """Return whether the group of each coefficient has any of `mask` (..., k, p)."""

    @abstractmethod
    def find_aligned_coef(self, coef: FloatArray, reference: FloatArray) -> BoolArray:
        """Return where no zero of the penalty's norms lies between `reference` and `coef`."""

    @abstractmethod
    def compute_gap_terms(
        self,
        feature_indices: IndexArray,
        coef: FloatArray,
        negative_gradient: FloatArray,
        alphas: FloatArray,
        arrays: PenaltyArrays,
        y_squared_norms: FloatArray,
    ) -> GapTerms:
        """Return terms of shape (m, k) for `coef` (m, k, s) and `negative_gradient` (m, k, p).

        `arrays` is from `pack_kernel_arrays`, and `y_squared_norms` is (k,).
        """

    @abstractmethod
    def share_across_outputs(self, values: FloatArray) -> FloatArray:
        """Average `values` (..., k) over coupled outputs, which have one gap and one objective."""

    def find_selected_features(self, coef: FloatArray) -> BoolArray:
        """Return the support of `coef` (..., k, p). Coupled outputs have one: (..., 1, p)."""
        return np.asarray(coef.any(axis=-2, keepdims=True) if self.couples_outputs else coef != 0)

    @cached_property
    def is_allowed(self) -> BoolArray:
        """(p,): whether each feature is not excluded."""
        if not len(self.bounds):
            return np.ones(len(self.l1_weights), bool)
        return self.bounds[:, 0] < self.bounds[:, 1]

    @cached_property
    def is_bounded(self) -> BoolArray:
        """(p,): whether each feature is allowed and has a finite bound."""
        is_finite = np.isfinite(self.bounds) if len(self.bounds) else np.zeros((1, 2), bool)
        return self.is_allowed & (is_finite[:, 0] | is_finite[:, 1])

    @cached_property
    def unpenalized_indices(self) -> IndexArray:
        """The allowed features whose weights are both zero."""
        weights = self.l1_weights + self.l2_weights
        if weights.all():
            return np.empty(0, np.int64)
        return np.flatnonzero(self.is_allowed & (weights == 0))

    @property
    def is_ridge(self) -> bool:
        """Whether the penalty is a positive definite quadratic form."""
        is_quadratic = not self.l1_weights.any() and bool(self.l2_weights.all())
        return is_quadratic and not self.is_bounded.any()

    @cached_property
    def _sign_bounds(self) -> FloatArray:
        return compute_sign_bounds(self.bounds)

    def _project_at_zero(self, negative_gradient: FloatArray) -> FloatArray:
        return (
            clip_to_bounds(negative_gradient, self._sign_bounds)
            if len(self.bounds)
            else negative_gradient
        )

    def select_features(self, feature_indices: IndexArray) -> Self:
        weights = self.l1_weights[feature_indices], self.l2_weights[feature_indices]
        return type(self)(*weights, select_bounds(self.bounds, feature_indices))

    def select_coordinates(self, outputs: IndexArray, feature_indices: IndexArray) -> Self:
        """Return the penalty of the coefficients `[outputs, feature_indices]` as one output."""
        return self.select_features(feature_indices)

    def exclude_features(self, feature_indices: IndexArray) -> Self:
        l2_weights = self.l2_weights.copy()
        bounds = expand_bounds(self.bounds, len(l2_weights))
        l2_weights[feature_indices], bounds[feature_indices] = 1.0, 0.0
        return replace(self, l2_weights=l2_weights, bounds=bounds)

    def pack_kernel_arrays(
        self, x_squared_norms: FloatArray, inverse_min_singular_value: float
    ) -> PenaltyArrays:
        """Return the arrays for a target of norm 1; `scale_roundoff` adapts them to another."""
        return PenaltyArrays(
            self.l1_weights,
            self.l2_weights,
            self.bounds,
            np.sqrt(x_squared_norms),
            GRADIENT_ROUNDOFF,
            inverse_min_singular_value,
        )
