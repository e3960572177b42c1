"""The interface of a Newton step, and the elimination of its free coordinates."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from spectre.linalg.gram import check_gram_memory, estimate_dense_gram_cost
from spectre.matrix.block import PAIR_COST
from spectre.runtime.types import EPS, BoolArray, FloatArray, IndexArray
from spectre.solver.likelihood.objective import Evaluation, WorkingSet
from spectre.subproblem.loss_requests import HessianRequest

# A curvature below this fraction of its scale is round-off.
MIN_RELATIVE_CURVATURE = 8 * EPS


class Steps(NamedTuple):
    """The minimizers of m quadratic models, each plus the penalty."""

    target: FloatArray
    """(m, k, s + 1)"""
    energy: FloatArray
    """(m,): `Δᵀ H Δ` for the step `Δ`, where a model's Hessian is its scale times `H`."""
    is_truncated: BoolArray | bool = False
    """(m,): whether a model was left short of the tolerance, for a later one to replace."""


class StepSolver(ABC):
    """Solves the quadratic models of a block of fits on one working set."""

    reference: Evaluation | None = None
    """The fit whose Hessian all models share, or None if each has its own."""
    setup_cost = 0.0
    """The cost of a new solver with a new Hessian."""

    @abstractmethod
    def solve_models(
        self,
        fit_indices: IndexArray,
        fits: Evaluation,
        alphas: FloatArray,
        scales: FloatArray,
        tol: float,
    ) -> Steps:
        """Solve the models at `fits`, to a gap of `tol` times their objective.

        `fit_indices` are their positions in the block, which identify state between calls.
        """


class StepTooSlowError(Exception):
    """An iterative step has stalled, or has cost as much as another solver would."""


def estimate_hessian_cost(working_set: WorkingSet) -> float:
    model, size = working_set.objective.model, len(working_set.coordinates)
    row_count = model.statistics.row_count
    # The sparse features that are selected tend to have far more entries than the average one.
    pair_cost = PAIR_COST * working_set.entry_cost**2 / row_count
    return max(
        model.estimate_gram_cost(size), min(pair_cost, estimate_dense_gram_cost(row_count, size))
    )


def compute_hessian(
    working_set: WorkingSet, coef: FloatArray, coordinates: IndexArray
) -> FloatArray:
    check_gram_memory(len(coordinates))
    request = HessianRequest(working_set.columns, coef, coordinates)
    model = working_set.objective.model
    return model.sum_request(request, working_set.feature_indices)  # type: ignore[no-any-return]


def compute_curvature_floors(
    working_set: WorkingSet, coordinates: IndexArray, total_curvature: float
) -> FloatArray:
    """Return the Hessian's diagonal entries at and below which they are round-off."""
    norms = working_set.column_norms[coordinates % working_set.shape[1]]
    return np.asarray(np.maximum(MIN_RELATIVE_CURVATURE * total_curvature * norms * norms, 1e-300))


def compute_inverse_root(hessian: FloatArray, floors: FloatArray) -> FloatArray:
    """Return `R` such that `R Rᵀ` is the pseudoinverse of `hessian`, in standardized units.

    Dependent features, and the intercepts of a multinomial model, make a Hessian singular.
    """
    diagonal = hessian.diagonal()
    scales = np.where(diagonal > floors, np.maximum(diagonal, floors) ** -0.5, 0.0)
    if len(scales) <= 1:
        return scales.reshape(len(scales), len(scales))
    values, vectors = np.linalg.eigh(hessian * scales * scales[:, None])
    is_resolved = values > MIN_RELATIVE_CURVATURE * len(values) ** 0.5 * max(values[-1], 1.0)
    return np.asarray(vectors[:, is_resolved] * scales[:, None] / np.sqrt(values[is_resolved]))


class Elimination(NamedTuple):
    """The exact minimization over the free coordinates, as a function of the others.

    It generalizes centering by the working weights. It also makes the dual point of a step
    orthogonal to the free coordinates, however accurately the others are solved.
    """

    inverse_root: FloatArray
    """(f, r): see `compute_inverse_root`."""
    projections: FloatArray
    """(r, c): the constrained coordinates in that basis. `projectionsᵀ projections` is what the
    free coordinates explain of their Hessian."""

    @classmethod
    def from_rows(
        cls, working_set: WorkingSet, free_block: FloatArray, cross_block: FloatArray, total: float
    ) -> Elimination:
        """Build it from the Hessian's blocks (f, f) and (f, c), of total curvature `total`."""
        floors = compute_curvature_floors(working_set, working_set.free, total)
        inverse_root = compute_inverse_root(free_block, floors)
        return cls(inverse_root, inverse_root.T @ cross_block)


class ReducedStepSolver(StepSolver):
    """A solver that works on the constrained coordinates, after `Elimination` of the others."""

    def __init__(self, working_set: WorkingSet, elimination: Elimination) -> None:
        self._working_set, self._elimination = working_set, elimination

    @abstractmethod
    def _solve_reduced(
        self,
        fit_indices: IndexArray,
        coef: FloatArray,
        negative_gradient: FloatArray,
        objectives: FloatArray,
        alphas: FloatArray,
        tol: float,
    ) -> None:
        """Move `coef` and `negative_gradient`, both (m, c), to the solutions in place."""

    def solve_models(
        self,
        fit_indices: IndexArray,
        fits: Evaluation,
        alphas: FloatArray,
        scales: FloatArray,
        tol: float,
    ) -> Steps:
        # Scaling a Hessian is the same as dividing the gradient and alpha by the scale.
        free, constrained = self._working_set.free, self._working_set.constrained
        inverse_root, projections = self._elimination
        gradient = fits.negative_gradient.reshape(len(scales), -1) / scales[:, None]
        target = fits.coef.reshape(len(scales), -1).copy()
        free_gradient = gradient.take(free, axis=1) @ inverse_root
        energy = np.vecdot(free_gradient, free_gradient)
        if len(constrained):
            start = target.take(constrained, axis=1)
            start_gradient = gradient.take(constrained, axis=1) - free_gradient @ projections
            coef, gradient = start.copy(), start_gradient.copy()
            self._solve_reduced(
                fit_indices, coef, gradient, fits.objective / scales, alphas / scales, tol
            )
            target[:, constrained], step = coef, coef - start
            energy += np.abs(np.vecdot(step, start_gradient - gradient))
            free_gradient -= step @ projections.T
        target[:, free] += free_gradient @ inverse_root.T
        return Steps(target.reshape(fits.coef.shape), energy)


def compute_reduced_hessian(
    working_set: WorkingSet, reference: Evaluation
) -> tuple[FloatArray, Elimination]:
    """Return the Schur complement of the free coordinates in the Hessian at `reference`."""
    coordinates, total = working_set.coordinates, reference.total_curvature.item()
    hessian = compute_hessian(working_set, reference.coef, coordinates)
    free, constrained = map(coordinates.searchsorted, (working_set.free, working_set.constrained))
    free_rows = hessian[free]
    elimination = Elimination.from_rows(
        working_set, free_rows[:, free], free_rows[:, constrained], total
    )
    floors = compute_curvature_floors(working_set, working_set.constrained, total)
    damping = working_set.damping / MIN_RELATIVE_CURVATURE * floors
    floors = np.maximum(floors, MIN_RELATIVE_CURVATURE * hessian.diagonal()[constrained])
    reduced = elimination.projections.T @ elimination.projections.copy()
    if len(constrained) and constrained[-1] == len(constrained) - 1:
        hessian = hessian[: len(constrained), : len(constrained)]
    else:
        hessian = hessian.take(constrained, axis=0).take(constrained, axis=1)
    np.subtract(hessian, reduced, out=reduced)
    np.fill_diagonal(reduced, np.maximum(reduced.diagonal(), floors) + damping)
    return reduced, elimination
