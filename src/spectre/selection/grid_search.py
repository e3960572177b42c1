"""The search over l1_ratio, alpha and relax, for `cross_validate` and the CV estimators."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from spectre.fitting import build_problem, relax_solutions, solve_grid, validate_path_length
from spectre.inputs.options import Settings
from spectre.inputs.rows import InputMetadata
from spectre.results.cross_validation import ErrorCurve
from spectre.results.path import Path
from spectre.runtime import progress
from spectre.runtime.threads import run_parallel, split_range
from spectre.runtime.types import FloatArray
from spectre.selection.fold_models import FoldModels
from spectre.selection.scoring import Scoring
from spectre.solver.device.problem import DeviceProblem, solve_together
from spectre.solver.dispatch import share_row_gram
from spectre.solver.problem import PenalizedProblem
from spectre.solver.solution import SolutionBlock, deduplicate_alphas, gather_coef
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.statistics import SummaryStatistics

# Below this cost per pass, a fit spends its time in Python, and threads would contend for the GIL.
_MIN_THREADED_COST = 1e5
# The folds that a device solves as one batch. Each may need a Gram matrix there.
_MAX_DEVICE_FOLDS = 12


def search_grid(
    fold_models: FoldModels,
    settings: Settings,
    l1_ratios: Iterable[float],
    build_grid: Callable[[PenalizedProblem], FloatArray],
    *,
    finish_run: Callable[[CrossValidationRun], None] | None = None,
    per_output: bool = False,
    scoring: Scoring | None = None,
) -> tuple[CrossValidationRun, dict[float, ErrorCurve]]:
    """Cross-validate each unique l1_ratio, and return the best run and every run's error curve.

    `build_grid` returns the alphas for the problem on all rows. `finish_run` is called on each run
    before it is compared, and may extend its grid. The first run wins a tie.
    """
    best_run, curves, scoring = None, {}, scoring or Scoring(settings.create_family())
    for l1_ratio in dict.fromkeys(l1_ratios):
        run = CrossValidationRun(fold_models, settings, l1_ratio, build_grid, per_output, scoring)
        if finish_run is not None:
            finish_run(run)
        curves[l1_ratio] = run.curve
        if best_run is None or run.curve.min_error < best_run.curve.min_error:
            best_run = run
        del run  # Only the best run stays in memory while the next one is solved.
    assert best_run is not None
    return best_run, curves


def compute_default_l1_ratio(model: QuadraticModel, settings: Settings) -> float:
    """Return `s / (1 + s)`, with `s` the root mean square of the outputs' standard deviations.

    For a family other than the Gaussian the coefficients do not scale with `y`, so this is 0.5.
    """
    if settings.family != "gaussian":
        return 0.5
    centered_model = model.build_centered() if model.build_centered else model
    target_std = float(np.sqrt(centered_model.statistics.y_squared_norms.mean())) or 1.0
    return target_std / (1 + target_std)


def estimate_parallel_cost(model: QuadraticModel, fit_count: int) -> float:
    """Return the cost of `fit_count` fits for `run_parallel`, or 0 if threads would not help."""
    pass_cost = model.output_count * model.matvec_cost
    return fit_count * pass_cost if pass_cost > _MIN_THREADED_COST else 0.0


@dataclass(frozen=True)
class _SplitResult:
    """The solutions on one training set, for r values of `relax` and m unique alphas."""

    statistics: SummaryStatistics
    alphas: FloatArray
    blocks_by_relax: list[list[SolutionBlock]]
    test_errors: FloatArray
    """(r, m, k): errors. Zero for the path on all rows, which has no test set."""

    def concatenate_path(self, extension: _SplitResult) -> _SplitResult:
        """Return this result followed by `extension`, whose alphas are smaller."""
        offset = self.test_errors.shape[1]

        def shift_block(block: SolutionBlock) -> SolutionBlock:
            return block._replace(first_alpha_index=block.first_alpha_index + offset)

        block_pairs = zip(self.blocks_by_relax, extension.blocks_by_relax, strict=True)
        return _SplitResult(
            self.statistics,
            np.concatenate([self.alphas, extension.alphas]),
            [[*blocks, *map(shift_block, new_blocks)] for blocks, new_blocks in block_pairs],
            np.concatenate([self.test_errors, extension.test_errors], axis=1),
        )


class CrossValidationRun:
    """The paths of one l1_ratio, on all rows and on each fold's training set.

    `relax`, `curve` and `fold_errors` (folds, alphas, outputs or 1) are those of the value of
    `relax` with the lowest error. `is_truncated` is true once `max_features` has ended the grid.
    """

    def __init__(
        self,
        fold_models: FoldModels,
        settings: Settings,
        l1_ratio: float,
        build_grid: Callable[[PenalizedProblem], FloatArray],
        per_output: bool,
        scoring: Scoring,
    ) -> None:
        self._fold_models, self._settings = fold_models, settings
        self._relax_values = np.atleast_1d(settings.relax).tolist()
        self.l1_ratio, self.per_output, self.scoring = l1_ratio, per_output, scoring
        self._results: list[_SplitResult] = []
        self.full_problem = build_problem(
            fold_models.build_train_model(None), settings, l1_ratio, fold_models.alpha_count
        )
        grid, problem = build_grid(self.full_problem), self.full_problem
        # With `standardize`, each fold scales the features differently.
        if problem.family.is_quadratic and not settings.standardize:
            share_row_gram(problem.model, problem.penalty, len(grid))
        self._results = self._solve_splits(grid)
        validate_path_length(self.alphas, grid, settings)
        self.is_truncated = len(self.alphas) < len(grid)
        self._select_relax()

    @property
    def alphas(self) -> FloatArray:
        return self._results[0].alphas

    @property
    def relax(self) -> float:
        return float(self._relax_values[self._relax_index])

    @property
    def full_blocks(self) -> list[SolutionBlock]:
        """The solutions on all rows."""
        return self._results[0].blocks_by_relax[self._relax_index]

    def build_paths(self, metadata: InputMetadata) -> list[Path]:
        """Return the path on all rows, followed by each fold's path."""
        return [
            Path(
                self.alphas,
                self.l1_ratio,
                self.relax,
                result.blocks_by_relax[self._relax_index],
                result.statistics,
                metadata,
            )
            for result in self._results
        ]

    def append_alphas(self, alphas: FloatArray) -> None:
        """Continue every path with `alphas`, which decrease from below the current grid."""
        extensions = self._solve_splits(alphas)
        solved_count = len(extensions[0].alphas)
        self.is_truncated = solved_count < len(alphas)
        if solved_count:
            self._results = [
                result.concatenate_path(extension)
                for result, extension in zip(self._results, extensions, strict=True)
            ]
            self._select_relax()

    def _select_relax(self) -> None:
        """Compute the error curve of each value of `relax`, and store the lowest."""
        _, unique_indices = deduplicate_alphas(self.alphas)
        errors = np.stack([result.test_errors for result in self._results[1:]], axis=1)
        errors = errors[:, :, unique_indices]
        if not self.per_output:
            errors = errors.sum(axis=3, keepdims=True)
        fold_weights, repeat_count = self._fold_models.fold_weights, self._fold_models.repeat_count
        curves = [
            ErrorCurve.from_fold_errors(self.alphas, fold_errors, fold_weights, repeat_count)
            for fold_errors in errors
        ]
        self._relax_index = int(np.argmin([curve.min_error for curve in curves]))
        self.curve, self.fold_errors = curves[self._relax_index], errors[self._relax_index]

    def _solve_splits(self, alphas: FloatArray) -> list[_SplitResult]:
        """Solve at `alphas` on all rows (fold None), and on each fold's training set."""
        folds: list[int | None] = [None, *range(self._fold_models.fold_count)]
        self.full_problem.check_path_memory(len(folds) * len(alphas))
        progress.increase_total(len(folds) * len(alphas) * self.full_problem.model.output_count)
        results = []
        if self._settings.max_features is not None:
            # The path on all rows determines the alpha at which every fold's path ends.
            results.append(self._solve_split(alphas, folds.pop(0)))
            alphas = results[0].alphas
            if not len(alphas):
                return results
        if not isinstance(self.full_problem, DeviceProblem):
            cost = estimate_parallel_cost(self._fold_models.full_model, len(folds) * len(alphas))
            return results + run_parallel(partial(self._solve_split, alphas), folds, cost)
        unique_alphas, _ = deduplicate_alphas(alphas)
        for part in split_range(len(folds), -(-len(folds) // _MAX_DEVICE_FOLDS)):
            problems: list[Any] = [self._build_split_problem(alphas, fold) for fold in folds[part]]
            solve_together(problems, unique_alphas, self._settings.tol, len(unique_alphas) == 1)
            pairs = zip(folds[part], problems, strict=True)
            results += [self._solve_split(alphas, fold, problem) for fold, problem in pairs]
        return results

    def _get_split_settings(self, fold: int | None) -> Settings:
        return self._settings if fold is None else replace(self._settings, max_features=None)

    def _build_split_problem(self, grid: FloatArray, fold: int | None) -> PenalizedProblem:
        problem = self.full_problem
        if fold is not None:
            model = self._fold_models.build_train_model(fold)
            problem = build_problem(model, self._get_split_settings(fold), self.l1_ratio, grid)
        if self._results and (
            isinstance(problem, DeviceProblem) or not problem.family.is_quadratic
        ):
            result = self._results[0 if fold is None else fold + 1]
            last_index = result.test_errors.shape[1] - 1
            problem.set_warm_start(
                gather_coef(result.blocks_by_relax[0], last_index, result.statistics)
            )
        return problem

    def _solve_split(
        self, grid: FloatArray, fold: int | None, problem: PenalizedProblem | None = None
    ) -> _SplitResult:
        fold_models, settings = self._fold_models, self._get_split_settings(fold)
        problem = problem or self._build_split_problem(grid, fold)
        alphas, blocks = solve_grid(problem, grid, settings)
        is_certified = all(block.certified.all() for block in blocks)
        if fold_models.has_precomputed_moments and not (is_certified and alphas.all()):
            # A Gram matrix squares the condition number, so the rows give a more accurate solution.
            row_model = fold_models.build_train_model(fold, use_moments=False)
            problem = build_problem(row_model, settings, self.l1_ratio, grid)
            with progress.suspend_progress():
                alphas, blocks = solve_grid(problem, grid, settings)
        statistics = problem.model.statistics
        blocks_by_relax = relax_solutions(problem, blocks, self._relax_values)
        unique_count = len(set(alphas.tolist()))
        test_errors = np.zeros((len(blocks_by_relax), unique_count, len(statistics.y_mean)))
        if fold is not None:
            score_block = self.scoring.create_scorer(fold_models, fold, problem.model)
            for errors, relaxed_blocks in zip(test_errors, blocks_by_relax, strict=True):
                for block in relaxed_blocks:
                    errors[block.index_slices] = score_block(block)
            if not fold_models.keeps_coef:  # The last block may still start an extension.
                blocks_by_relax = [
                    [*(block.drop_coef() for block in blocks[:-1]), *blocks[-1:]]
                    for blocks in blocks_by_relax
                ]
        return _SplitResult(statistics, alphas, blocks_by_relax, test_errors)
