"""The objective of coupled outputs, and its restriction to a working set."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spectre.families.base import Family
from spectre.penalties.base import Penalty
from spectre.penalties.bounds import clip_to_bounds
from spectre.penalties.elastic_net import ElasticNetPenalty
from spectre.penalties.kernels import PenaltyArrays
from spectre.runtime.types import EPS, BoolArray, FloatArray, IndexArray
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.loss_requests import GradientRequest
from spectre.subproblem.row_shard import WorkingColumns

# A working set with this fraction of the features reads them all. Its block is then contiguous, is
# reused by later working sets, and also serves the certificate.
_MIN_DENSE_FRACTION = 0.7


@dataclass(frozen=True)
class Objective:
    """The loss of k outputs that are solved together, plus alpha times `penalty`."""

    model: QuadraticModel
    """It sums requests over the rows, and has their statistics."""
    family: Family
    outputs: slice
    penalty: Penalty
    fits_intercept: bool
    is_allowed: BoolArray
    """(k, p): the coefficients that may be nonzero."""
    roundoff_scale: float = 0.0
    """See `RowLoss`."""

    @property
    def loss_roundoff(self) -> float:
        return 16 * EPS * self.roundoff_scale

    @cached_property
    def arrays(self) -> PenaltyArrays:
        return self.penalty.pack_kernel_arrays(self.model.statistics.x_squared_norms, 0.0)

    @cached_property
    def flat_penalty(self) -> tuple[Penalty, PenaltyArrays]:
        """The penalty of the k p coefficients as one output, unless its groups span outputs."""
        output_count, feature_count = self.is_allowed.shape
        if output_count == 1 or self.penalty.couples_outputs:
            return self.penalty, self.arrays
        outputs, indices = np.divmod(np.arange(output_count * feature_count), feature_count)
        return self.penalty.select_coordinates(outputs, indices), self.arrays.select_features(
            indices
        )

    @cached_property
    def is_smooth(self) -> BoolArray:
        """(k, p): the allowed coefficients without an L1 term, which are never screened out."""
        return np.asarray(self.is_allowed & (self.penalty.l1_weights == 0))

    def remove_penalty(self) -> Objective:
        """Return the loss alone, within the same bounds."""
        zeros = np.zeros(self.model.feature_count)
        return replace(self, penalty=ElasticNetPenalty(zeros, zeros, self.penalty.bounds))

    def select_columns(self, feature_indices: IndexArray) -> WorkingColumns:
        return WorkingColumns.from_statistics(self.model.statistics, feature_indices, self.outputs)


class Fits(NamedTuple):
    """m fits on the same sorted features."""

    feature_indices: IndexArray
    coef: FloatArray
    """(m, k, s + 1): the last column is the intercept at the features' means."""

    def select_features(self, feature_indices: IndexArray) -> FloatArray:
        """Return the coefficients of other sorted features, which include all nonzero ones."""
        coef = np.zeros((*self.coef.shape[:2], len(feature_indices) + 1))
        used = np.flatnonzero(self.coef[..., :-1].any(axis=(0, 1)))
        coef[..., feature_indices.searchsorted(self.feature_indices[used])] = self.coef[..., used]
        coef[..., -1] = self.coef[..., -1]
        return coef


class Evaluation(NamedTuple):
    """m fits on a working set, with their objectives and derivatives."""

    coef: FloatArray
    objective: FloatArray
    total_curvature: FloatArray
    negative_gradient: FloatArray

    def select_fits(self, indices: IndexArray | slice) -> Evaluation:
        return Evaluation(*(array[indices] for array in self))

    def assign_fits(self, indices: IndexArray, other: Evaluation) -> None:
        for array, values in zip(self, other, strict=True):
            array[indices] = values


class WorkingSet:
    """The coefficients that a Newton step may change: `is_included` (k, p), and the intercepts.

    `coordinates` are their sorted indices in a flattened (k, s + 1) array. They divide into the
    `free` ones, which have no penalty and no bound, and the `constrained` ones.
    """

    def __init__(self, objective: Objective, is_included: BoolArray) -> None:
        self.objective, self.is_included = objective, is_included
        indices, feature_count = np.flatnonzero(is_included.any(axis=0)), is_included.shape[1]
        if len(indices) > _MIN_DENSE_FRACTION * feature_count:
            indices = np.arange(feature_count)
        self.feature_indices = indices
        self.columns = objective.select_columns(indices)
        self.penalty = penalty = objective.penalty.select_features(indices)
        self.shape = len(is_included), len(indices) + 1
        mask = np.empty(self.shape, bool)
        mask[:, :-1], mask[:, -1] = is_included.take(indices, axis=1), objective.fits_intercept
        self.coordinates = np.flatnonzero(mask)
        self.column_norms = np.append(objective.arrays.column_norms[indices], 1.0)
        """(s + 1,)"""
        is_unpenalized = penalty.l1_weights + penalty.l2_weights == 0
        self.is_unpenalized = mask & np.append(is_unpenalized, True)
        """(k, s + 1), with or without bounds."""
        is_free = mask & np.append(is_unpenalized & ~penalty.is_bounded, True)
        self.free, self.constrained = np.flatnonzero(is_free), np.flatnonzero(mask & ~is_free)
        self.arrays = objective.arrays.select_features(indices[self.constrained % self.shape[1]])
        """Those of the `constrained` coordinates."""
        self.damping = 0.0
        """The fraction of a typical curvature that an explicit Hessian adds to each of those."""
        self.needs_exact_steps = np.count_nonzero(self.is_unpenalized) > len(self.free)
        """Whether an unpenalized coordinate has bounds. A dual point needs its exact optimum."""
        if self.needs_exact_steps:  # A positive value guards against steps along dependent ones.
            self.arrays = self.arrays._replace(inverse_min_singular_value=1.0)

    @cached_property
    def entry_cost(self) -> float:
        """The cost of reading the column of each constrained coordinate, for rows in memory."""
        matrix = self.objective.model.matrix
        assert matrix is not None
        return matrix.estimate_column_cost(self.feature_indices[self.constrained % self.shape[1]])

    def fix_features(self) -> WorkingSet:
        """Return this working set with only the intercepts as coordinates."""
        fixed = copy(self)
        fixed.coordinates = fixed.free = self.free[self.free % self.shape[1] == self.shape[1] - 1]
        fixed.constrained = self.constrained[:0]
        return fixed

    def clip_coef(self, coef: FloatArray) -> None:
        coef[..., :-1] = clip_to_bounds(coef[..., :-1], self.penalty.bounds)

    def compute_penalty(self, coef: FloatArray) -> FloatArray:
        """Return the penalty (m,) at `alpha = 1`."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self.penalty.compute_value(coef[..., :-1])

    def evaluate_fits(self, coef: FloatArray, alphas: FloatArray) -> Evaluation:
        request = GradientRequest(self.columns, coef)
        sums = self.objective.model.sum_request(request, self.feature_indices)
        objective = sums[:, 0] + alphas * self.compute_penalty(coef)
        return Evaluation(coef, objective, sums[:, 1], sums[:, 2:].reshape(coef.shape))
