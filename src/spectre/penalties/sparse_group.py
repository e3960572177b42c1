"""The sparse-group penalty, of which the group lasso and the joint penalty are special cases."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from spectre.penalties import group_kernels
from spectre.penalties.base import NormTerms, Penalty
from spectre.penalties.bounds import select_bounds
from spectre.penalties.group_kernels import GroupArrays
from spectre.penalties.kernels import GapTerms, PenaltyArrays
from spectre.runtime.jit import kernel
from spectre.runtime.types import BoolArray, FloatArray, IndexArray


class GroupLayout(NamedTuple):
    """The s allowed features in the order of their G groups, with each group's weights."""

    order: IndexArray
    scales: FloatArray
    """(s,): the factor from a coefficient to its standardized value."""
    sizes: IndexArray
    starts: IndexArray
    norm_weights: FloatArray
    l1_weights: FloatArray
    l2_weights: FloatArray


@dataclass(frozen=True)
class SparseGroupPenalty(Penalty):
    """A fraction `1 − within_group_ratio` of the L1 term is replaced by each group's 2-norm.

    `l1_weights / scales` and `l2_weights / scales²` are constant within a group.
    """

    labels: IndexArray
    """(p,): the group of each feature. An unpenalized feature is alone in its group."""
    scales: FloatArray
    """(p,): the norms are those of `scales * coef`."""
    size_factors: FloatArray
    """(p,): the multiplier of the norm of each feature's group."""
    within_group_ratio: float
    is_joint: bool
    """Whether a group spans all outputs."""

    is_separable = False

    @property
    def couples_outputs(self) -> bool:
        return self.is_joint

    @cached_property
    def layout(self) -> GroupLayout:
        order = self.labels.argsort(kind="stable")
        if len(self.bounds):
            order = order[self.is_allowed[order]]
        labels, is_start = self.labels[order], np.ones(len(order) + 1, bool)
        np.not_equal(labels[1:], labels[:-1], out=is_start[1:-1])
        starts, ratio = is_start.nonzero()[0], self.within_group_ratio
        first = order[starts[:-1]]
        scales = self.scales[first]
        l1_weights = self.l1_weights[first] / scales
        return GroupLayout(
            order,
            self.scales[order],
            starts[1:] - starts[:-1],
            starts,
            (1 - ratio) * self.size_factors[first] * l1_weights,
            ratio * l1_weights,
            self.l2_weights[first] / scales / scales,
        )

    def pack_group_arrays(self, arrays: PenaltyArrays) -> GroupArrays:
        """Convert the result of `pack_kernel_arrays` to the order and the units of `layout`."""
        order, scales = self.layout[:2]
        bounds = select_bounds(self.bounds, order) * scales[: len(self.bounds), None]
        column_norms = arrays.column_norms[order] / scales
        return GroupArrays(*self.layout[3:], bounds, column_norms, *arrays[4:])

    def _sum_groups(self, values: FloatArray) -> FloatArray:
        """Sum `values` (..., k, s), in the order of `layout`, to (..., k or 1, G)."""
        if self.is_joint:
            values = values.sum(axis=-2, keepdims=True)
        return np.add.reduceat(values, self.layout.starts[:-1], axis=-1)

    def _broadcast_groups(self, values: FloatArray) -> FloatArray:
        """Expand `values` (..., G) to (..., p), with zero for an excluded feature."""
        result = np.zeros((*values.shape[:-1], len(self.labels)))
        result[..., self.layout.order] = values.repeat(self.layout.sizes, axis=-1)
        return result

    def compute_value(self, coef: FloatArray) -> FloatArray:
        layout = self.layout
        coef = coef.take(layout.order, axis=-1) * layout.scales
        squares = self._sum_groups(coef * coef)
        value = np.sqrt(squares) @ layout.norm_weights + squares @ layout.l2_weights / 2
        if self.within_group_ratio:
            value += self._sum_groups(np.abs(coef)) @ layout.l1_weights
        return np.asarray(value.sum(axis=-1))

    def compute_dual_norms(self, negative_gradient: FloatArray) -> FloatArray:
        layout = self.layout
        gradient = self._project_at_zero(negative_gradient).take(layout.order, 1) / layout.scales
        gradients = gradient[None] if self.is_joint else gradient[:, None]
        alphas = group_kernels.compute_entry_alphas(np.ascontiguousarray(gradients), *layout[3:6])
        return self._broadcast_groups(alphas) * self._entry_weights

    @cached_property
    def _entry_weights(self) -> FloatArray:
        return np.where(self.l1_weights > 0, self.l1_weights, self.scales)

    def get_mean_group_size(self, output_count: int) -> float:
        mean_size = max(len(self.layout.order), 1) / max(len(self.layout.sizes), 1)
        return mean_size * (output_count if self.is_joint else 1)

    def split_l1_term(self) -> NormTerms:
        ratio, labels = self.within_group_ratio, np.unique(self.labels, return_inverse=True)[1]
        norm_scales = (1 - ratio) * self.size_factors * self.l1_weights
        return NormTerms(ratio * self.l1_weights, norm_scales, labels)

    def pool_within_groups(self, values: FloatArray) -> FloatArray:
        squares = self._sum_groups(((values / self.scales) ** 2)[None, self.layout.order])[0]
        return self._broadcast_groups(np.sqrt(squares / self.layout.sizes)) * self.scales

    def expand_to_groups(self, mask: BoolArray) -> BoolArray:
        counts = self._sum_groups(mask.take(self.layout.order, axis=-1).astype(np.float64))
        return np.broadcast_to(self._broadcast_groups(counts) > 0, mask.shape).copy()

    def find_aligned_coef(self, coef: FloatArray, reference: FloatArray) -> BoolArray:
        layout, products = self.layout, coef * reference
        sums = self._sum_groups(products.take(layout.order, axis=-1) * layout.scales**2)
        is_aligned = self._broadcast_groups(sums) > 0
        return is_aligned & (products > 0) if self.within_group_ratio else is_aligned

    def compute_gap_terms(
        self,
        feature_indices: IndexArray,
        coef: FloatArray,
        negative_gradient: FloatArray,
        alphas: FloatArray,
        arrays: PenaltyArrays,
        y_squared_norms: FloatArray,
    ) -> GapTerms:
        (alpha_count, output_count, size), layout = coef.shape, self.layout
        count = output_count if self.is_joint else 1
        shape = alpha_count, output_count // count, count
        positions = np.full(len(self.labels), -1)
        positions[feature_indices] = np.arange(size)
        terms = np.empty((len(GapTerms._fields), *shape[:2]))
        _fill_terms(
            np.ascontiguousarray(coef).reshape(*shape, size),
            np.ascontiguousarray(negative_gradient).reshape(*shape, -1),
            (layout.order, positions, layout.scales),
            alphas,
            self.pack_group_arrays(arrays),
            np.sqrt(y_squared_norms.reshape(shape[1:]).sum(axis=1)),
            terms,
        )
        if count > 1:  # Each output gets an equal part of the sums and of the squared projection.
            divisors = np.array(GapTerms(count, 1, count, count, count**0.5, 1))
            terms = (terms / divisors[:, None, None]).repeat(count, axis=2)
        return GapTerms(*terms)

    def share_across_outputs(self, values: FloatArray) -> FloatArray:
        if not self.is_joint:
            return values
        return np.asarray(values.mean(axis=-1, keepdims=True).repeat(values.shape[-1], axis=-1))

    def select_features(self, feature_indices: IndexArray) -> Self:
        return type(self)(
            self.l1_weights[feature_indices],
            self.l2_weights[feature_indices],
            select_bounds(self.bounds, feature_indices),
            self.labels[feature_indices],
            self.scales[feature_indices],
            self.size_factors[feature_indices],
            self.within_group_ratio,
            self.is_joint,
        )

    def select_coordinates(self, outputs: IndexArray, feature_indices: IndexArray) -> Self:
        penalty = self.select_features(feature_indices)
        if self.is_joint:
            return replace(penalty, is_joint=False)
        return replace(penalty, labels=penalty.labels + outputs * (self.labels.max(initial=0) + 1))


@kernel
def _fill_terms(
    coef: FloatArray,
    negative_gradient: FloatArray,
    layout: tuple[IndexArray, IndexArray, FloatArray],
    alphas: FloatArray,
    arrays: GroupArrays,
    y_norms: FloatArray,
    out: FloatArray,
) -> None:
    """Evaluate each fit's sets of coupled outputs. `layout` has each feature's index in `coef`."""
    order, positions, scales = layout
    shape = coef.shape[2], len(order)
    scaled_coef, scaled_gradient = np.empty(shape), np.empty(shape)
    for fit in range(len(coef)):
        for output_set in range(len(y_norms)):
            for i in range(len(scaled_coef)):
                values, gradient = coef[fit, output_set, i], negative_gradient[fit, output_set, i]
                for j in range(len(order)):
                    feature = np.uint64(order[j])
                    position = positions[feature]
                    scaled_coef[i, j] = values[position] * scales[j] if position >= 0 else 0.0
                    scaled_gradient[i, j] = gradient[feature] / scales[j]
            roundoff = arrays.gradient_roundoff * y_norms[output_set]
            output_arrays = GroupArrays(*arrays[:6], roundoff, arrays.inverse_min_singular_value)
            terms = group_kernels.compute_gap_terms(
                scaled_coef, scaled_gradient, alphas[fit], output_arrays
            )
            for field in range(len(terms)):
                out[field, fit, output_set] = terms[field]
