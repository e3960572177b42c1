"""`spectre.fit` and `spectre.fit_path`."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Unpack, cast

import numpy as np

from spectre.alpha_grid import build_alpha_grid, count_alphas, validate_alphas
from spectre.data.loading import load_data_source
from spectre.data.sources import ArraySource, DataSource, FoldSplit
from spectre.inputs import scalars
from spectre.inputs.options import Options, Settings, document_options, validate_rank_options
from spectre.inputs.tensors import requires_gradient
from spectre.results.fit import Fit
from spectre.results.path import Path, warn_if_unconverged
from spectre.runtime import progress
from spectre.runtime.caller_warnings import warn_at_caller
from spectre.runtime.threads import limit_blas_threads
from spectre.runtime.types import FloatArray
from spectre.solver.device.problem import DeviceProblem
from spectre.solver.dispatch import should_solve_on_device
from spectre.solver.least_squares_problem import LeastSquaresProblem
from spectre.solver.likelihood.problem import LikelihoodProblem
from spectre.solver.problem import HostProblem, PenalizedProblem
from spectre.solver.solution import SolutionBlock, deduplicate_alphas, truncate_path
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.statistics import SummaryStatistics
from spectre.tables.frames import FeatureNames
lazy from spectre.autograd.implicit import attach_gradients


@document_options()
def fit(
    X: Any,
    y: Any = None,
    alpha: float = 1.0,
    *,
    l1_ratio: float = 0.5,
    start: Fit | None = None,
    **options: Unpack[Options],
) -> Fit:
    """Fit an elastic-net model at one alpha, and certify it by its duality gap.

    With sample weights `v` that sum to `V` and penalty factors `f`, minimize for each output::

        1/(2V) Σᵢ vᵢ d(yᵢ, ηᵢ)  +  alpha Σⱼ fⱼ (l1_ratio |wⱼ| + (1 − l1_ratio)/2 wⱼ²)

    Here `η = offset + b + X w`, and `d` is the unit deviance of `family`: by default `(y − η)²`.

    Parameters
    ----------
    X : array-like, sparse matrix, tensor or table of shape (n_samples, n_features)
        Training data. If `y` is omitted, a `Moments` or an iterable of `(X, y)` or
        `(X, weights, y)` batches.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
        Target values: labels for classification, and `(time, event)` or `(start, stop, event)`
        columns for Cox.
    alpha : float, default=1.0
        Penalty strength. 0 gives least squares, or maximum likelihood.
    l1_ratio : float, default=0.5
        Weight of the L1 term in the penalty, from 0 (ridge) to 1 (lasso).
    start : Fit, default=None
        A previous result to use as a warm start.
    {options}

    Returns
    -------
    Fit
        The solution, with `coef`, `intercept`, `gap` and `predict`. If an argument is a tensor
        that requires gradients, `coef`, `intercept` and the predictions are differentiable.

    Examples
    --------
    >>> import spectre
    >>> X, y = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0]], [0.0, 2.0, 4.0]
    >>> spectre.fit(X, y, alpha=0.5, l1_ratio=1).coef
    array([1.25, 0.  ])
    """
    arguments = {"X": X, "y": y, "alpha": alpha, "l1_ratio": l1_ratio, **options}
    with validate_rank_options(options) as shared_arguments:
        alpha = scalars.validate_non_negative("alpha", alpha)
        l1_ratio = scalars.validate_fraction("l1_ratio", l1_ratio)
        settings = Settings.from_options(options, fit)
        shared_arguments += [alpha, l1_ratio, settings]
        if not isinstance(start, Fit | None):
            raise TypeError(f"start must be a Fit, not {type(start).__name__}.")
        if y is None or settings.group is not None:
            _reject_gradients(list(arguments.values()))
    is_differentiable = any(map(requires_gradient, arguments.values()))
    relax_values = [settings.relax]
    if is_differentiable and settings.family != "gaussian":
        if settings.family == "cox":
            raise ValueError(
                "Gradients are not supported for family='cox'. Detach the inputs, or use "
                "torch.no_grad()."
            )
        settings = replace(settings, tol=0.0)  # The derivatives assume the KKT conditions.
    if is_differentiable and (settings.relax > 0 or requires_gradient(arguments.get("relax"))):
        relax_values += [0.0, 1.0]  # The gradient interpolates between these two solutions.
    with _limit_blas_for_arrays(y):
        source = load_data_source(X, y, settings, transform_batch=_reject_gradients)
        paths = _solve_paths(source, np.array([alpha]), l1_ratio, settings, relax_values, start)
    if not settings.intercept:
        attach_feature_std(paths[0], source, FoldSplit())
    warn_if_unconverged(paths[:1], settings.tol)
    if not is_differentiable:
        return paths[0][0]
    fits = [path[0] for path in paths]
    return attach_gradients(fits, cast(ArraySource, source), settings, arguments)


@document_options()
def fit_path(
    X: Any, y: Any = None, alphas: Any = 100, *, l1_ratio: float = 0.5, **options: Unpack[Options]
) -> Path:
    """Fit the elastic-net model of `fit` at a sequence of alphas, and certify each solution.

    Parameters
    ----------
    X : array-like, sparse matrix, tensor or table of shape (n_samples, n_features)
        Training data. If `y` is omitted, a `Moments` or an iterable of `(X, y)` or
        `(X, weights, y)` batches.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
        Target values: labels for classification, and `(time, event)` or `(start, stop, event)`
        columns for Cox.
    alphas : int or array-like of shape (n_alphas,), default=100
        Penalty strengths, in any order. An int is the length of a log-spaced grid that descends
        from the smallest alpha at which all penalized coefficients are zero.
    l1_ratio : float, default=0.5
        Weight of the L1 term in the penalty, from 0 (ridge) to 1 (lasso).
    {options}

    Returns
    -------
    Path
        The solutions, in the order of `alphas`. `path[i]` is the `Fit` at `path.alphas[i]`.

    Examples
    --------
    >>> import spectre
    >>> X, y = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0]], [0.0, 2.0, 4.0]
    >>> spectre.fit_path(X, y, alphas=[2, 0.5], l1_ratio=1).coef
    array([[0.  , 0.  ],
           [1.25, 0.  ]])
    """
    with validate_rank_options(options) as shared_arguments:
        alphas = validate_alphas(alphas)
        l1_ratio = scalars.validate_fraction("l1_ratio", l1_ratio)
        settings = Settings.from_options(options, fit_path)
        shared_arguments += [alphas, l1_ratio, settings]
    with _limit_blas_for_arrays(y):
        source = load_data_source(X, y, settings)
        path = solve_source_path(source, alphas, l1_ratio, settings)
    if not settings.intercept:
        attach_feature_std(path, source, FoldSplit())
    warn_if_unconverged([path], settings.tol)
    return path


def _limit_blas_for_arrays(y: Any) -> AbstractContextManager[None]:
    """Return one BLAS limit for loading and solving, which would otherwise each set their own.

    Without `y`, loading runs the user's data loader, so it must not be wrapped in a limit.
    """
    return nullcontext() if y is None else limit_blas_threads()


def _reject_gradients(batch: Any) -> Any:
    """Return `batch`, unless it is a tuple or list with a tensor that requires gradients."""
    if isinstance(batch, tuple | list) and any(map(requires_gradient, batch)):
        raise ValueError(
            "Gradients need all rows in one process, and are not supported with batches, Moments "
            "or group. Pass X and y as tensors, detach the inputs, or use torch.no_grad()."
        )
    return batch


def attach_feature_std(path: Path, source: DataSource, split: FoldSplit) -> None:
    """Store the features' standard deviations over `split` in `path`, for their effects.

    A path without an intercept has uncentered statistics, so this costs one more pass.
    """
    path._feature_std = source.run_task(lambda: source.build_model(split, True).feature_std)


def solve_source_path(
    source: DataSource, alphas: int | FloatArray, l1_ratio: float, settings: Settings
) -> Path:
    """Run `fit_path` on loaded data and validated arguments."""
    return _solve_paths(source, alphas, l1_ratio, settings, [settings.relax])[0]


def _solve_paths(
    source: DataSource,
    alphas: int | FloatArray,
    l1_ratio: float,
    settings: Settings,
    relax_values: list[float],
    start: Fit | None = None,
) -> list[Path]:
    """Solve the penalized path once, and return one `Path` for each of `relax_values`."""
    settings = settings.broadcast_to_features(source.feature_count, source.metadata)

    def solve_and_relax() -> tuple[FloatArray, list[list[SolutionBlock]], SummaryStatistics, int]:
        with limit_blas_threads(), progress.show_progress(settings.progress):
            model = source.build_model(FoldSplit(), settings.intercept)
            validate_target_mean(model, settings)
            problem = build_problem(model, settings, l1_ratio, alphas)
            if start is not None:
                problem.set_warm_start(
                    _align_start_coef(start, model, source.metadata.feature_names)
                )
            grid = build_alpha_grid(alphas, problem)
            progress.increase_total(len(grid) * model.output_count)
            solved_alphas, blocks = solve_grid(problem, grid, settings)
            validate_path_length(solved_alphas, grid, settings)
            blocks_by_relax = relax_solutions(problem, blocks, relax_values)
            return solved_alphas, blocks_by_relax, model.statistics, problem.unrelaxed_count

    solved_alphas, blocks_by_relax, statistics, unrelaxed_count = source.run_task(solve_and_relax)
    if unrelaxed_count:
        warn_at_caller(
            f"{unrelaxed_count} fit(s) are not relaxed: their selected features separate or "
            "interpolate the rows, so no unpenalized refit exists. Increase alpha, or omit relax.",
            UserWarning,
        )
    metadata = settings.attach_groups(source.metadata)
    return [
        Path(solved_alphas, l1_ratio, relax, blocks, statistics, metadata)
        for relax, blocks in zip(relax_values, blocks_by_relax, strict=True)
    ]


def _align_start_coef(
    start: Fit, model: QuadraticModel, feature_names: FeatureNames | None
) -> FloatArray:
    """Return the (k, p) coefficients of `start`, matched by feature name if both have names."""
    coef = np.atleast_2d(start._coef)
    if coef.shape != (model.output_count, model.feature_count):
        raise ValueError(
            f"start has {coef.shape[1]} columns and {len(coef)} outputs, but X has "
            f"{model.feature_count} columns and y has {model.output_count} outputs."
        )
    if not (feature_names and start.feature_names):
        return coef
    coef_by_name = dict(zip(start.feature_names, coef.T, strict=True))
    zeros = np.zeros(model.output_count)
    return np.array([coef_by_name.get(name, zeros) for name in feature_names]).T


def build_problem(
    model: QuadraticModel, settings: Settings, l1_ratio: float, alphas: int | FloatArray
) -> PenalizedProblem:
    """Combine `model` with the penalty that `settings` and `l1_ratio` define."""
    problem = build_host_problem(model, settings, l1_ratio, alphas)
    if should_solve_on_device(model, problem.family.is_quadratic):
        return DeviceProblem(problem)
    return problem


def build_host_problem(
    model: QuadraticModel, settings: Settings, l1_ratio: float, alphas: int | FloatArray
) -> HostProblem:
    """Return that problem for the host's solvers, which use an accelerator only for products."""
    penalty = settings.build_model_penalty(model, l1_ratio)
    family, limit = settings.create_family(), settings.feature_limit
    if family.is_quadratic:
        return LeastSquaresProblem(model, penalty, count_alphas(alphas), limit)
    return LikelihoodProblem(model, family, penalty, settings.intercept, limit)


def explain_degenerate_target(model: QuadraticModel, settings: Settings) -> str | None:
    """Return why the target of `model` has no fit in the family of `settings`, or None."""
    if (family := settings.create_family()).is_quadratic:
        return None
    centered_model = model.build_centered() if model.build_centered else model
    return family.explain_degenerate_target(centered_model.statistics.y_mean)


def validate_target_mean(model: QuadraticModel, settings: Settings) -> None:
    if cause := explain_degenerate_target(model, settings):
        raise ValueError(
            f"{cause} (among the rows of positive weight), so family={settings.family!r} has "
            "nothing to fit."
        )


def relax_solutions(
    problem: PenalizedProblem, blocks: list[SolutionBlock], fractions: list[float]
) -> list[list[SolutionBlock]]:
    """Call `problem.relax_solutions`, unless it would change nothing."""
    if not blocks or not any(fractions):
        return [blocks] * len(fractions)
    return problem.relax_solutions(blocks, fractions)


def solve_grid(
    problem: PenalizedProblem, alphas: FloatArray, settings: Settings
) -> tuple[FloatArray, list[SolutionBlock]]:
    """Return the `alphas` that satisfy `max_features`, and their solutions.

    The blocks cover the unique alphas in decreasing order. A single alpha is refined to round-off.
    """
    unique_alphas, _ = deduplicate_alphas(alphas)
    blocks = problem.solve_path(unique_alphas, settings.tol, len(unique_alphas) == 1)
    blocks, solved_count = truncate_path(blocks, len(unique_alphas), settings.feature_limit)
    if solved_count < len(unique_alphas):
        alphas = alphas[alphas > unique_alphas[solved_count]]
    return alphas, blocks


def validate_path_length(
    solved_alphas: FloatArray, requested_alphas: FloatArray, settings: Settings
) -> None:
    """Raise a ValueError if `max_features` truncated the path before its first solution."""
    if not len(solved_alphas):
        raise ValueError(
            f"The solution at the largest requested alpha ({requested_alphas.max():g}) has more "
            f"than max_features={settings.max_features} nonzero features. Increase max_features, "
            "alpha or l1_ratio, or call fit_path with an integer alphas."
        )
