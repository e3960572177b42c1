"""The problem of the squared loss."""

from functools import cached_property

import numpy as np

from spectre.families.gaussian import GAUSSIAN
from spectre.penalties.base import Penalty
from spectre.penalties.bounds import clip_to_bounds
from spectre.runtime import progress
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.dispatch import select_gram_model, should_use_eigendecomposition
from spectre.solver.driver import solve_problem
from spectre.solver.null_model import NullModel
from spectre.solver.problem import (
    MAX_REFINED_COST,
    MIN_RELATIVE_GRADIENT,
    HostProblem,
    PenalizedProblem,
)
from spectre.solver.relaxation import blend_coef, compute_refits
from spectre.solver.solution import PathProblem, SolutionBlock, WarmStart, flatten_block
from spectre.solver.unpenalized import solve_unpenalized
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.gram_model import GramModel

# Round-off in the predictions fails a fit only beyond this fraction of the objective at zero.
_MIN_ROUNDOFF_TOL = 1e-6


class LeastSquaresProblem(HostProblem):
    """`model` under `penalty`. The expected `alpha_count` and `max_features` select the methods."""

    def __init__(
        self,
        model: QuadraticModel,
        penalty: Penalty,
        alpha_count: int,
        max_features: float = np.inf,
    ) -> None:
        super().__init__(model, GAUSSIAN, penalty, max_features)
        self._alpha_count = alpha_count
        self._warm_start: WarmStart | None = None
        has_groups = penalty.get_mean_group_size(1) > 1
        self.refines_single_fit = not has_groups or model.matvec_cost <= MAX_REFINED_COST

    @cached_property
    def gram_model(self) -> GramModel | None:
        return select_gram_model(self.model, self.penalty, self._alpha_count, self.max_features)

    @cached_property
    def null_model(self) -> NullModel:
        return NullModel(self.model, self.penalty, lambda: self.gram_model or self.model)

    @cached_property
    def null_gradient_norms(self) -> FloatArray:
        null_fit, statistics = self.null_model.fit, self.model.statistics
        dual_norms = self.penalty.compute_dual_norms(null_fit.negative_gradient)
        norms: FloatArray = np.abs(dual_norms).max(axis=0)
        if len(null_fit.feature_indices):  # Features in their span have only round-off left.
            max_norms = np.sqrt(statistics.x_squared_norms * statistics.y_squared_norms.sum())
            norms *= norms > MIN_RELATIVE_GRADIENT * max_norms
        return norms

    def set_warm_start(self, coef: FloatArray) -> None:
        statistics = self.model.statistics
        coef = clip_to_bounds(coef, self.null_model.reduced_penalty.bounds)
        indices = np.flatnonzero(coef.any(axis=0) & (statistics.x_squared_norms > 0))
        start = WarmStart.from_coef(self.gram_model or self.model, indices, coef.take(indices, 1))
        if (start.rss <= statistics.y_squared_norms).all():
            self._warm_start = start

    def solve_path(
        self, alphas: FloatArray, tol: float, refine_to_roundoff: bool
    ) -> list[SolutionBlock]:
        self.check_path_memory(len(alphas))
        positive_alphas, blocks = alphas[alphas > 0], []
        if len(positive_alphas):
            null_model = self.null_model
            problem = PathProblem(
                self.model,
                null_model.reduced_penalty,
                positive_alphas,
                tol,
                refine_to_roundoff and (self.refines_single_fit or tol == 0),
                self._warm_start or null_model.fit,
                null_model.inverse_min_singular_value,
                self.max_features,
            )
            blocks = solve_problem(problem, self.gram_model)
            blocks = [null_model.restore_dependent_features(block, tol) for block in blocks]
        if len(positive_alphas) < len(alphas):
            block = solve_unpenalized(self.model, self.penalty.bounds, tol)
            blocks.append(block._replace(first_alpha_index=len(positive_alphas)))
            progress.advance_progress(block.gap.size)
        return [self._finalize_block(block, tol) for block in blocks]

    def relax_solutions(
        self, blocks: list[SolutionBlock], fractions: list[float]
    ) -> list[list[SolutionBlock]]:
        refits = compute_refits(self.model, self.gram_model, self.penalty, blocks)
        return [
            [
                blend_coef(block, refit, fraction, self.penalty).attach_intercept(
                    self.model.statistics
                )
                for block, refit in zip(blocks, refits, strict=True)
            ]
            for fraction in fractions
        ]

    def compute_residual_gradient(self, coef: FloatArray) -> tuple[FloatArray, FloatArray]:
        model, support = self.gram_model or self.model, np.flatnonzero(coef.any(axis=0))
        return model.compute_negative_gradient(support, coef[:, support], model.output_indices)

    def restrict_features(
        self, feature_indices: IndexArray, alpha_count: int
    ) -> tuple[PenalizedProblem, IndexArray]:
        model = GramModel.from_model(self.model, feature_indices)
        penalty = self.penalty.select_features(feature_indices)
        return LeastSquaresProblem(model, penalty, alpha_count), feature_indices

    def get_device_model(self) -> QuadraticModel:
        return self.model if self.model.device_rows else self.gram_model or self.model

    def supports_device(self, alpha_count: int) -> bool:
        if not (self.model.device_rows or self.gram_model):
            return False
        if should_use_eigendecomposition(
            self.model, self.penalty, alpha_count * self.model.output_count
        ):
            return False
        return not (
            len(self.penalty.unpenalized_indices) and self.null_model.has_dependent_features
        )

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
        count = values.shape[1] // gap.shape[1]
        gap, objective = (array.repeat(count, axis=1) / count for array in (gap, objective))
        fits = feature_indices, np.ascontiguousarray(values[..., :-1]), gap, objective
        progress.advance_progress(gap.size)
        block = SolutionBlock(alpha_index, output_index, *fits, np.ones(gap.shape, bool))
        return [self._finalize_block(block, tol)]

    def _finalize_block(self, block: SolutionBlock, tol: float) -> SolutionBlock:
        """Attach the intercept, add its round-off to the gap, and reset diverged fits to zero."""
        model, statistics, outputs = self.model, self.model.statistics, block.index_slices[1]
        feature_indices, coef, gap, objective, certified = block[2:7]
        error = statistics.bound_prediction_roundoff(feature_indices, coef, outputs)
        roundoff = error * error
        if model.matrix is None:  # Merging shards by their rounded means shifts the rows as much.
            roundoff += error * np.sqrt(8 * objective)
        zero_objective = statistics.y_squared_norms[outputs] / 2
        certified = certified & (roundoff <= max(tol, _MIN_ROUNDOFF_TOL) * zero_objective)
        if not certified.all():
            share_across_outputs = self.penalty.share_across_outputs
            fits = flatten_block(outputs.start, coef)
            loss_roundoff = model.bound_loss_roundoff(feature_indices, *fits).reshape(gap.shape)
            max_objective = share_across_outputs(objective + loss_roundoff + roundoff)
            certified = share_across_outputs(certified.astype(np.float64)) == 1.0
            is_worse = ~certified & ~(max_objective <= share_across_outputs(zero_objective))
            coef = np.where(is_worse[..., None], 0.0, coef)
            objective = np.where(is_worse, zero_objective, objective)
            # The minimum is at least 0, so any bound on the objective is a valid gap.
            gap = np.where(is_worse, zero_objective, np.minimum(gap + roundoff, max_objective))
        else:
            gap = gap + roundoff
        block = SolutionBlock(*block[:3], coef, gap, objective, certified)
        return block.attach_intercept(statistics)
