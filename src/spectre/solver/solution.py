"""The input and the output of a solver."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from spectre.families.baseline_hazard import BaselineHazard
from spectre.penalties.base import Penalty
from spectre.penalties.kernels import PenaltyArrays, scale_roundoff
from spectre.runtime.threads import split_range
from spectre.runtime.types import BoolArray, FloatArray, IndexArray
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.statistics import SummaryStatistics

# The dense coefficients in one block, which bounds the memory of its certificate.
_MAX_BLOCK_SIZE = 2**22


class SolutionBlock(NamedTuple):
    """The fits of k consecutive outputs at m consecutive alphas.

    A solve returns a list of blocks that cover all fits. Where two overlap, the later one is valid,
    and the earlier one has zero coefficients.
    """

    first_alpha_index: int
    first_output_index: int
    feature_indices: IndexArray
    coef: FloatArray
    """(m, k, s): the coefficients of `feature_indices`. All others are zero."""
    gap: FloatArray
    """(m, k), as are the remaining fields."""
    objective: FloatArray
    certified: BoolArray
    intercept: FloatArray = np.empty((0, 0))
    """Set by `attach_intercept`, once the coefficients are final."""
    baseline: BaselineHazard | None = None
    """That of each Cox fit."""

    @property
    def index_slices(self) -> tuple[slice, slice]:
        """The position of this block in a table of alphas by outputs."""
        (alpha_index, output_index), (alpha_count, output_count) = self[:2], self.gap.shape
        alpha_slice = slice(alpha_index, alpha_index + alpha_count)
        return alpha_slice, slice(output_index, output_index + output_count)

    def expand_coef(self, feature_count: int) -> FloatArray:
        """Return the coefficients (m, k, p) of all features."""
        dense_coef = np.zeros((*self.gap.shape, feature_count))
        dense_coef[..., self.feature_indices] = self.coef
        return dense_coef

    def slice_alphas(self, start: int, stop: int) -> SolutionBlock:
        """Return the fits `start:stop` of this block, without the features that none selects."""
        arrays: list[Any] = [None if item is None else item[start:stop] for item in self[3:]]
        indices, is_selected = self.feature_indices, arrays[0].any(axis=(0, 1))
        if not is_selected.all():
            indices, arrays[0] = indices[is_selected], arrays[0].compress(is_selected, axis=2)
        return SolutionBlock(self.first_alpha_index + start, self[1], indices, *arrays)

    def drop_coef(self) -> SolutionBlock:
        """Return only the certificates of this block."""
        return self._replace(feature_indices=np.empty(0, np.int64), coef=self.coef[..., :0].copy())

    def attach_intercept(self, statistics: SummaryStatistics) -> SolutionBlock:
        output_slice = self.index_slices[1]
        intercept = statistics.compute_intercept(self.feature_indices, self.coef, output_slice)
        return SolutionBlock(*self[:7], intercept)


def flatten_block(first_output_index: int, coef: FloatArray) -> tuple[FloatArray, IndexArray]:
    """Return `coef` (m, k, s) as (m k, s), and the output index of each of those fits."""
    alpha_count, output_count, size = coef.shape
    fit_count = alpha_count * output_count
    return coef.reshape(fit_count, size), np.arange(fit_count) % output_count + first_output_index


def gather_coef(
    blocks: list[SolutionBlock], alpha_index: int, statistics: SummaryStatistics
) -> FloatArray:
    """Return the dense coefficients (k, p) of all outputs at `alpha_index`."""
    coef = np.zeros(statistics.xy_products.shape)
    for block in blocks:
        alpha_slice, output_slice = block.index_slices
        if alpha_slice.start <= alpha_index < alpha_slice.stop:
            coef[output_slice] = 0.0
            coef[output_slice, block.feature_indices] = block.coef[alpha_index - alpha_slice.start]
    return coef


def truncate_path(
    blocks: list[SolutionBlock], alpha_count: int, max_features: float
) -> tuple[list[SolutionBlock], int]:
    """Return the fits before the first that selects more than `max_features`, and their count."""
    if max_features == np.inf:
        return blocks, alpha_count
    all_indices = np.unique(np.concatenate([block.feature_indices for block in blocks]))
    is_selected = np.zeros((alpha_count, len(all_indices)), bool)
    for block in blocks:
        positions = all_indices.searchsorted(block.feature_indices)
        is_selected[block.index_slices[0], positions] |= block.coef.any(axis=1)
    count = [*(is_selected.sum(axis=1) > max_features), True].index(True)
    blocks = [block for block in blocks if block.first_alpha_index < count]
    return [block.slice_alphas(0, count - block.first_alpha_index) for block in blocks], count


def deduplicate_alphas(alphas: FloatArray) -> tuple[FloatArray, IndexArray]:
    """Return the distinct `alphas` in decreasing order, and the index of each alpha among them."""
    # Sorting would take a tenth of the time of the smallest fits and paths.
    if len(alphas) == 1 or (alphas[1:] < alphas[:-1]).all():
        return alphas, np.arange(len(alphas))
    negated, indices = np.unique(-alphas, return_inverse=True)
    return -negated, indices


class WarmStart(NamedTuple):
    """The fits of k outputs that a solver continues from."""

    alpha: float
    """The alpha that they were fitted for, or 0 if none."""
    feature_indices: IndexArray
    coef: FloatArray
    """(k, s)"""
    negative_gradient: FloatArray
    """(k, p)"""
    rss: FloatArray
    """(k,)"""

    @classmethod
    def from_coef(
        cls, model: QuadraticModel, feature_indices: IndexArray, coef: FloatArray
    ) -> WarmStart:
        gradient, rss = model.compute_negative_gradient(feature_indices, coef, model.output_indices)
        return cls(0.0, feature_indices, coef, gradient, rss)

    @classmethod
    def create_zero(cls, statistics: SummaryStatistics) -> WarmStart:
        indices, coef = np.empty(0, np.int64), np.empty((len(statistics.y_mean), 0))
        return cls(0.0, indices, coef, statistics.xy_products, statistics.y_squared_norms)

    def select_outputs(self, outputs: slice) -> WarmStart:
        alpha, indices, coef, negative_gradient, rss = self
        return WarmStart(alpha, indices, coef[outputs], negative_gradient[outputs], rss[outputs])

    def select_coef(self, feature_indices: IndexArray) -> FloatArray:
        """Return the coefficients (k, len(feature_indices)) of any features."""
        dense_coef = np.zeros(self.negative_gradient.shape)
        dense_coef[:, self.feature_indices] = self.coef
        return dense_coef.take(feature_indices, axis=1)


@dataclass(frozen=True)
class PathProblem:
    """A request for the fits of all outputs at `alphas`, which are positive and decreasing."""

    model: QuadraticModel
    penalty: Penalty
    alphas: FloatArray
    tol: float
    refine_to_roundoff: bool
    """Whether to continue past `tol` until the KKT conditions hold to round-off."""
    warm_start: WarmStart
    inverse_min_singular_value: float = 0.0
    """See `PenaltyArrays`."""
    max_features: float = np.inf
    """An output may stop at its first fit that selects more features than this."""

    @cached_property
    def unit_arrays(self) -> PenaltyArrays:
        """The kernel arrays for a target of norm 1."""
        x_squared_norms = self.model.statistics.x_squared_norms
        return self.penalty.pack_kernel_arrays(x_squared_norms, self.inverse_min_singular_value)

    @cached_property
    def ridge_sensitivity(self) -> float:
        """The gap at `alpha = 1` from a gradient error of `‖xⱼ‖` on each ridge feature."""
        arrays = self.unit_arrays
        has_ridge = arrays.l2_weights > 0
        with np.errstate(over="ignore"):
            return float(arrays.column_norms[has_ridge] ** 2 @ (0.5 / arrays.l2_weights[has_ridge]))

    def get_kernel_arrays(self, outputs: slice) -> PenaltyArrays:
        """Return the kernel arrays for one output, or for coupled outputs."""
        y_squared_norms = self.model.statistics.y_squared_norms[outputs]
        return scale_roundoff(self.unit_arrays, sum(y_squared_norms.tolist()))


def split_alphas(problem: PathProblem, outputs: slice) -> list[slice]:
    """Return the ranges of alphas whose dense fits of `outputs` are certified at a time."""
    element_count = (
        len(problem.alphas) * (outputs.stop - outputs.start) * problem.model.feature_count
    )
    return split_range(len(problem.alphas), element_count // _MAX_BLOCK_SIZE + 1)
