"""The problem of any family but the Gaussian."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from spectre.families.base import Family
from spectre.penalties.base import Penalty
from spectre.penalties.bounds import clip_to_bounds
from spectre.runtime import progress
from spectre.runtime.memory import retain_freed_memory
from spectre.runtime.types import BoolArray, FloatArray, IndexArray
from spectre.solver.certificate import is_certified
from spectre.solver.likelihood.certificate import Proposal, compute_certificate
from spectre.solver.likelihood.objective import Fits, Objective, WorkingSet
from spectre.solver.likelihood.path import PathSolver, PathStart, SolvedFits
from spectre.solver.likelihood.unpenalized import (
    SeparationError,
    certify_intercepts,
    maximize_likelihood,
    solve_intercepts,
)
from spectre.solver.problem import (
    MAX_REFINED_COST,
    HostProblem,
    PenalizedProblem,
    compute_entry_weights,
)
from spectre.solver.relaxation import blend_coef
from spectre.solver.solution import SolutionBlock
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.loss_requests import ScaleRequest
from spectre.subproblem.row_shard import WorkingColumns

# Newton's method gives the coefficients to round-off at this tolerance, which no gap can confirm.
_ROUNDOFF_TOL, _MIN_CERTIFIED_TOL = 1e-20, 1e-14
_NO_FEATURES = np.empty(0, np.int64)


class LikelihoodProblem(HostProblem):
    """Its outputs are solved together if the loss or the penalty couples them, else one by one."""

    def __init__(
        self,
        model: QuadraticModel,
        family: Family,
        penalty: Penalty,
        intercept: bool,
        max_features: float = np.inf,
    ) -> None:
        super().__init__(model, family, penalty, max_features)
        # The Cox loss does not depend on an intercept, so its model is centered without one.
        self.fits_intercept = intercept and not family.is_survival
        self.refines_single_fit = model.matvec_cost <= MAX_REFINED_COST
        self._warm_coef: FloatArray | None = None
        retain_freed_memory()

    @cached_property
    def _null_fits(self) -> list[tuple[Objective, SolvedFits]]:
        """The objective and the unpenalized features' fit, for each set of coupled outputs."""
        count = self.model.output_count
        size = count if self.family.couples_outputs or self.penalty.couples_outputs else 1
        return [self._solve_null(slice(start, start + size)) for start in range(0, count, size)]

    def _solve_null(self, outputs: slice) -> tuple[Objective, SolvedFits]:
        model, statistics = self.model, self.model.statistics
        is_usable = self.penalty.is_allowed & (statistics.x_squared_norms > 0)
        is_allowed = is_usable[None].repeat(outputs.stop - outputs.start, axis=0)
        objective = Objective(
            model, self.family, outputs, self.penalty, self.fits_intercept, is_allowed
        )
        sums = model.sum_request(ScaleRequest(objective.select_columns(_NO_FEATURES)), _NO_FEATURES)
        objective = replace(objective, roundoff_scale=sums.item(0))
        intercept = self.family.apply_link(statistics.y_mean[outputs]) - sums[1:]
        start = Fits(_NO_FEATURES, self.fits_intercept * intercept[None, :, None])
        # Without an offset, the link of the mean is optimal.
        is_optimal = not (len(self.penalty.unpenalized_indices) or sums[1:].any())
        if is_optimal and (solved := certify_intercepts(objective, start)):
            return objective, solved
        is_unpenalized = np.zeros(is_allowed.shape, bool)
        is_unpenalized[:, self.penalty.unpenalized_indices] = True
        try:
            return objective, maximize_likelihood(
                objective, is_allowed & is_unpenalized, start, True
            )
        except SeparationError:
            raise self._build_separation_error(
                "The unpenalized features", "Give them a positive penalty_factor, or remove them."
            ) from None

    def _build_separation_error(self, subject: str, remedy: str) -> SeparationError:
        separated = "the rows where y is zero from the others"
        if self.family.is_classification:
            separated = "the classes"
        elif self.family.is_survival:
            separated = "events from the rows that are at risk"
        return SeparationError(
            f"{subject} separate {separated}, at least in part. Separation leaves no finite "
            f"optimum: a coefficient would grow without limit. {remedy}"
        )

    @cached_property
    def curvature(self) -> float:
        if self.family.is_survival:
            return self.model.statistics.y_mean.item()
        total = sum(null.certificate.total_curvature.item() for _, null in self._null_fits)
        return total / self.model.output_count

    @cached_property
    def null_gradient_norms(self) -> FloatArray:
        norms = []
        for objective, (_, certificate) in self._null_fits:
            max_norms = certificate.gradient_scale * objective.arrays.column_norms
            norms.append(
                compute_entry_weights(self.penalty, certificate.negative_gradient[0], max_norms)
            )
        return np.asarray(np.max(norms, axis=0))

    def set_warm_start(self, coef: FloatArray) -> None:
        self._warm_coef = clip_to_bounds(coef, self.penalty.bounds)

    def _evaluate_coef(
        self, objective: Objective, null: SolvedFits, coef: FloatArray
    ) -> SolvedFits:
        """Return `coef` (k, p) with its best intercept, and its loss and gradient."""
        coef = coef[objective.outputs] * objective.is_allowed
        working_set = WorkingSet(objective, coef != 0)
        indices = working_set.feature_indices
        values = np.concatenate([coef[None].take(indices, axis=2), null.fits.coef[..., -1:]], 2)
        if objective.fits_intercept:
            values = solve_intercepts(working_set, values)
        proposal = Proposal(values, values, None, np.ones(1))
        certificate = compute_certificate(working_set, proposal, np.full(1, 1e-300), 0.0, True)
        return SolvedFits(Fits(indices, values), certificate)

    def compute_residual_gradient(self, coef: FloatArray) -> tuple[FloatArray, FloatArray]:
        results = [self._evaluate_coef(*null, coef).certificate for null in self._null_fits]
        gradient = np.concatenate([result.negative_gradient[0] for result in results])
        deviance = 2 * np.concatenate([result.objective for result in results])
        size = len(gradient) // len(deviance)
        return gradient, deviance.repeat(size) / size

    def restrict_features(
        self, feature_indices: IndexArray, alpha_count: int
    ) -> tuple[PenalizedProblem, IndexArray]:
        all_indices = np.arange(self.model.feature_count)
        penalty = self.penalty.exclude_features(np.setdiff1d(all_indices, feature_indices))
        return LikelihoodProblem(self.model, self.family, penalty, self.fits_intercept), all_indices

    def solve_path(
        self, alphas: FloatArray, tol: float, refine_to_roundoff: bool
    ) -> list[SolutionBlock]:
        self.check_path_memory(len(alphas))
        solver_tol = 0.0 if refine_to_roundoff and self.refines_single_fit else tol
        tolerances = max(solver_tol, _MIN_CERTIFIED_TOL), solver_tol or _ROUNDOFF_TOL
        blocks = []
        for objective, null in self._null_fits:
            alpha_index, start = 0, self._select_start(objective, null, alphas.item(0))
            solver = PathSolver(objective, start, *tolerances)
            for solved in solver.solve_path(alphas[alphas > 0]):
                blocks.append(block := self._build_block(objective, solved, alpha_index, tol))
                alpha_index += len(block.coef)
                may_exceed = len(block.feature_indices) > self.max_features
                if may_exceed and block.coef.any(axis=1).sum(axis=1).max() > self.max_features:
                    break
            else:
                if alpha_index < len(alphas):
                    solved = self._solve_unpenalized(objective, null)
                    blocks.append(
                        self._build_block(objective.remove_penalty(), solved, alpha_index, tol)
                    )
        return blocks

    def _select_start(self, objective: Objective, null: SolvedFits, alpha: float) -> PathStart:
        if self._warm_coef is not None:
            fits, certificate = self._evaluate_coef(objective, null, self._warm_coef)
            penalty, coef = self.penalty.select_features(fits.feature_indices), fits.coef[0, :, :-1]
            value = penalty.compute_value(coef)
            if certificate.objective[0] + alpha * value <= null.certificate.objective[0]:
                return PathStart(0.0, fits, certificate.negative_gradient[0])
        return PathStart(self.max_alpha, null.fits, null.certificate.negative_gradient[0])

    def _solve_unpenalized(self, objective: Objective, null: SolvedFits) -> SolvedFits:
        is_allowed, row_count = objective.is_allowed, self.model.statistics.row_count
        try:
            if np.count_nonzero(is_allowed[0]) > 2 * row_count:
                # A subset of so many features tends to separate too, and costs far less.
                is_in_subset = np.cumsum(is_allowed, axis=1) <= 2 * row_count
                is_in_subset[:, null.fits.feature_indices] = True
                maximize_likelihood(objective, is_allowed & is_in_subset, null.fits, False)
            return maximize_likelihood(objective, is_allowed, null.fits, False)
        except SeparationError:
            raise self._build_separation_error(
                "At alpha=0, the features", "Use a positive alpha."
            ) from None

    def _build_block(
        self, objective: Objective, solved: SolvedFits, alpha_index: int, tol: float
    ) -> SolutionBlock:
        gap, value = solved.certificate[:2]
        certified = is_certified(gap - 2 * objective.loss_roundoff, value, 0.0, tol)
        position = alpha_index, objective.outputs.start
        return self._convert_fits(
            objective.penalty, *position, solved.fits, (gap, value, certified)
        )

    def _convert_fits(
        self,
        penalty: Penalty,
        alpha_index: int,
        output_index: int,
        fits: Fits,
        certificate: tuple[Any, ...],
    ) -> SolutionBlock:
        """Convert `fits` to the user's intercepts, and share their gaps among their outputs."""
        (indices, values), (gap, value, certified), size = fits, certificate, fits.coef.shape[1]
        arrays: list[Any] = [
            array[:, None].repeat(size, axis=1) for array in (gap / size, value / size, certified)
        ]
        block = SolutionBlock(alpha_index, output_index, indices, values[..., :-1], *arrays)
        is_free = penalty.l1_weights[indices] + penalty.l2_weights[indices] == 0
        block = self._attach_intercept(block, values[..., -1], is_free)
        progress.advance_progress(block.gap.size)
        return self._attach_baseline(block).slice_alphas(0, len(values))

    def supports_device(self, alpha_count: int) -> bool:
        # The null fits raise an error if the unpenalized features separate the rows.
        is_bounded_below = not len(self.penalty.unpenalized_indices) or bool(self._null_fits)
        return self.model.device_rows is not None and is_bounded_below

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
        return [
            self._convert_fits(
                self.penalty,
                alpha_index,
                output_index + i,
                Fits(feature_indices, coef),
                (gap[:, i], objective[:, i], np.ones(len(gap), bool)),
            )
            for i, coef in enumerate(np.split(values, gap.shape[1], axis=1))
        ]

    def _attach_intercept(
        self, block: SolutionBlock, intercept: FloatArray, is_free: BoolArray
    ) -> SolutionBlock:
        """Move `intercept` from the means to `X = 0`. `is_free` marks unpenalized columns."""
        coef, indices = block.coef.copy(), block.feature_indices
        if self.family.couples_outputs:
            # Adding a constant to all classes changes nothing, so center where it costs no penalty.
            is_free = is_free & ~self.penalty.is_bounded[indices] & coef.all(axis=1, keepdims=True)
            coef -= is_free * coef.mean(axis=1, keepdims=True)
        intercept = (intercept - coef @ self.model.statistics.x_mean[indices]) * self.fits_intercept
        if self.family.couples_outputs:
            intercept -= intercept.mean(axis=1, keepdims=True)
        return block._replace(coef=coef, intercept=intercept + 0.0)

    def _attach_baseline(self, block: SolutionBlock) -> SolutionBlock:
        if not self.family.is_survival:
            return block
        assert self.model.shard is not None
        columns = WorkingColumns.from_statistics(
            self.model.statistics, block.feature_indices, block.index_slices[1]
        )
        part: Any = self.model.shard.get_all_rows(columns)
        coef = np.concatenate([block.coef, (block.coef @ columns.center)[..., None]], axis=2)
        return block._replace(
            baseline=part.loss.compute_baseline(part.compute_linear_predictor(coef))
        )

    def relax_solutions(
        self, blocks: list[SolutionBlock], fractions: list[float]
    ) -> list[list[SolutionBlock]]:
        objectives = {objective.outputs.start: objective for objective, _ in self._null_fits}
        relaxed: list[list[SolutionBlock]] = [[] for _ in fractions]
        for block in blocks:
            objective = objectives[block.first_output_index]
            refit = self._compute_refits(objective, block)
            for result, fraction in zip(relaxed, fractions, strict=True):
                intercept = (1 - fraction) * block.intercept + fraction * refit.intercept
                blend = blend_coef(block, refit.coef, fraction, self.penalty)
                result.append(self._attach_baseline(blend._replace(intercept=intercept)))
        return relaxed

    def _compute_refits(self, objective: Objective, block: SolutionBlock) -> SolutionBlock:
        """Return `block` with the refit of each fit that has one."""
        indices, statistics = block.feature_indices, self.model.statistics
        intercept = block.intercept + block.coef @ statistics.x_mean[indices]
        values = np.concatenate([block.coef, intercept[..., None] * self.fits_intercept], axis=2)
        is_refitted = np.zeros(len(values), bool)
        for i, coef in enumerate(block.coef):
            is_allowed = np.zeros(objective.is_allowed.shape, bool)
            is_allowed[:, indices] = self.penalty.find_selected_features(coef)
            # With as many coefficients as rows, a refit would separate or interpolate them.
            if np.count_nonzero(is_allowed) < statistics.row_count * len(coef):
                with suppress(SeparationError):
                    start = Fits(indices, values[i : i + 1])
                    refit = maximize_likelihood(objective, is_allowed, start, False)
                    values[i], is_refitted[i] = refit.fits.select_features(indices)[0], True
        self.unrelaxed_count += int(np.count_nonzero(~is_refitted))
        block = block._replace(coef=values[..., :-1])
        return self._attach_intercept(block, values[..., -1], is_refitted[:, None, None])
