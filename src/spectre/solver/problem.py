"""The entry point of the solvers: a loss and a penalty, to be solved along a path."""

from abc import ABC, abstractmethod

import numpy as np

from spectre.families.base import Family
from spectre.penalties.base import Penalty
from spectre.runtime.memory import check_memory
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.solution import SolutionBlock
from spectre.subproblem.base import QuadraticModel

# A gradient below this fraction of its largest possible magnitude is round-off in the null model.
MIN_RELATIVE_GRADIENT = 1e-11
# A single fit of groups, or of a family other than the Gaussian, is refined to round-off only if a
# pass over the data costs at most this much.
MAX_REFINED_COST = 2e4


def compute_entry_weights(
    penalty: Penalty, negative_gradient: FloatArray, max_norms: FloatArray
) -> FloatArray:
    """Return the L1 weight at which each feature enters, or 0 if its gradient is round-off.

    `max_norms` (p,) is the largest gradient that each could have.
    """
    norms: FloatArray = np.abs(penalty.compute_dual_norms(negative_gradient)).max(axis=0)
    return norms * (
        penalty.is_allowed & (max_norms > 0) & (norms > MIN_RELATIVE_GRADIENT * max_norms)
    )


class PenalizedProblem(ABC):
    """The loss of `family` on the rows of `model`, plus alpha times `penalty`."""

    unrelaxed_count = 0
    """The fits that `relax_solutions` left unchanged, because they have no refit."""

    def __init__(
        self, model: QuadraticModel, family: Family, penalty: Penalty, max_features: float
    ) -> None:
        self.model, self.family, self.penalty = model, family, penalty
        self.max_features = max_features

    @property
    def curvature(self) -> float:
        """The null model's mean second derivative of the loss in the linear predictor."""
        return 1.0

    @property
    @abstractmethod
    def null_gradient_norms(self) -> FloatArray:
        """(p,): the L1 weight at which each feature would enter the null model."""

    @property
    def max_alpha(self) -> float:
        """The smallest alpha at which no feature with an L1 weight is selected."""
        l1_weights = np.where(self.penalty.l1_weights > 0, self.penalty.l1_weights, np.inf)
        with np.errstate(over="ignore"):
            return float((self.null_gradient_norms / l1_weights).max())

    def check_path_memory(self, fit_count: int) -> None:
        """Raise MemoryError if `fit_count` ridge fits of each output cannot be stored."""
        if self.max_features == np.inf and not self.penalty.l1_weights.any():
            feature_count, fit_count = self.model.feature_count, fit_count * self.model.output_count
            check_memory(
                8.0 * fit_count * feature_count,
                f"Storing {fit_count:,} ridge fits of {feature_count:,} features",
                "Use fewer alphas, folds or outputs; or increase l1_ratio.",
            )

    @abstractmethod
    def set_warm_start(self, coef: FloatArray) -> None:
        """Start from `coef` (k, p), clipped to the bounds, unless it fits worse than zero."""

    @abstractmethod
    def solve_path(
        self, alphas: FloatArray, tol: float, refine_to_roundoff: bool
    ) -> list[SolutionBlock]:
        """Return the fits of all outputs at `alphas`, which decrease strictly and may end in 0.

        With `max_features`, the fits may end anywhere after the first that selects more.
        """

    @abstractmethod
    def relax_solutions(
        self, blocks: list[SolutionBlock], fractions: list[float]
    ) -> list[list[SolutionBlock]]:
        """Return, for each of `fractions`, `blocks` moved by that fraction towards their refits."""

    @abstractmethod
    def compute_residual_gradient(self, coef: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the loss's negative gradient (k, p) and the mean deviance (k,) at `coef`."""

    @abstractmethod
    def restrict_features(
        self, feature_indices: IndexArray, alpha_count: int
    ) -> tuple[PenalizedProblem, IndexArray]:
        """Return the problem without the other features, and the index here of each of its own."""


class HostProblem(PenalizedProblem):
    """A problem that the host's solvers can solve, with what a `DeviceProblem` needs from it."""

    fits_intercept = False
    """Whether the intercept is a variable of the solver, and not implied by the means."""
    refines_single_fit = True
    """Whether `refine_to_roundoff` applies, or else a single fit stops at `tol`."""

    def get_device_model(self) -> QuadraticModel:
        """Return the model whose rows, or else whose Gram matrix, a device solves on."""
        return self.model

    @abstractmethod
    def supports_device(self, alpha_count: int) -> bool:
        """Return whether the device's solver applies, or raise an error that `solve_path` would."""

    @abstractmethod
    def finalize_fits(
        self,
        alpha_index: int,
        output_index: int,
        feature_indices: IndexArray,
        values: FloatArray,
        gap: FloatArray,
        objective: FloatArray,
        tol: float,
    ) -> list[SolutionBlock]:
        """Return the blocks of certified fits, from their first alpha and output on.

        `values` is (m, k, s + 1), with the intercept at the means last. `gap` and `objective` are
        (m, k), or (m, 1) for coupled outputs.
        """
