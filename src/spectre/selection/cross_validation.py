"""`spectre.cross_validate`."""

from collections.abc import Callable
from math import ceil
from typing import Any, Literal, Unpack

import numpy as np

from spectre.alpha_grid import (
    build_geometric_grid,
    compute_alpha_range,
    count_alphas,
    validate_alphas,
)
from spectre.data.distributed_source import DistributedSource
from spectre.data.folds import Folds
from spectre.data.loading import load_data_source
from spectre.data.sources import ArraySource, DataSource, FoldSplit
from spectre.fitting import attach_feature_std
from spectre.inputs import scalars
from spectre.inputs.options import Options, Settings, document_options, validate_rank_options
from spectre.inputs.rows import ValidatedRows
from spectre.results.cross_validation import RULES, CrossValidation, ErrorCurve
from spectre.results.path import Path, warn_if_unconverged
from spectre.results.prediction import compute_linear_predictor
from spectre.runtime import progress
from spectre.runtime.threads import limit_blas_threads, split_range
from spectre.runtime.types import FloatArray, IndexArray
from spectre.selection.fold_models import FoldModels
from spectre.selection.grid_extension import extend_grid
from spectre.selection.grid_search import compute_default_l1_ratio, search_grid
from spectre.selection.scoring import Scoring
from spectre.solver.problem import PenalizedProblem

# The number of (fold, output) pairs predicted in one pass over `X`. Each needs an (n,) array.
_PREDICTIONS_PER_PASS = 8


@document_options()
def cross_validate(
    X: Any,
    y: Any = None,
    alphas: Any = 100,
    *,
    l1_ratio: Any = None,
    folds: Any = 5,
    groups: Any = None,
    seed: int = 0,
    rule: Literal["min", "1se"] = "min",
    per_output: bool = False,
    scoring: Any = "deviance",
    **options: Unpack[Options],
) -> CrossValidation:
    """Select alpha, l1_ratio and relax by the error on held-out rows.

    Parameters
    ----------
    X : array-like, sparse matrix, tensor or table of shape (n_samples, n_features)
        Training data. If `y` is omitted, an iterable of `(X, y)` or `(X, weights, y)` batches.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
        Target values, as in `fit`.
    alphas : int or array-like of shape (n_alphas,), default=100
        Candidate penalty strengths. An int is the initial length of a log-spaced grid, which is
        extended while a smaller alpha may lower the error.
    l1_ratio : float or list of float, default=None
        Candidate weights of the L1 term in the penalty, from 0 (ridge) to 1 (lasso). None is
        equivalent to glmnet's `alpha=0.5`. For the Gaussian family that is `s / (1 + s)`, with `s`
        the standard deviation of `y`, which makes the selected model independent of the units of
        `y`. For the others it is 0.5. To refit with `fit` or `fit_path`, pass the result's value.
    folds : int, array-like of shape (n_samples,), iterable or splitter, default=5
        The number of folds, a fold label for each row, `(train, test)` index pairs, or a
        scikit-learn splitter. An int is stratified by class, or by event for Cox. With batches,
        it must be an int, and a hash assigns the rows.
    groups : array-like of shape (n_samples,), default=None
        An id for each row, such as its patient. Rows that share one are never split between a
        training and a test set. It is passed on to a splitter.
    seed : int, default=0
        Seed for assigning rows to folds if `folds` is an int.
    rule : "min" or "1se", default="min"
        Select the alpha with the lowest error, or the largest alpha whose error is within one
        standard error of the lowest.
    per_output : bool, default=False
        Whether to select a separate alpha for each output.
    scoring : str or callable, default="deviance"
        The error to minimize: "deviance" (the mean squared error for the Gaussian family), "mse",
        "mae", "misclassification", "auc" (as 1 − AUC), "c_index" (as 1 − C), or a function of a
        fold's `(y, linear_predictor, weights)`.
    {options}

    Returns
    -------
    CrossValidation
        The error curve, the `path` on all rows, and the selected `Fit` as `best`.

    Examples
    --------
    >>> import numpy as np
    >>> import spectre
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 10))
    >>> y = 2 * X[:, 3] - X[:, 7] + 0.1 * rng.normal(size=100)
    >>> spectre.cross_validate(X, y, l1_ratio=[0.5, 1], rule="1se").best.support
    array([3, 7])
    """
    result, _ = cross_validate_with_source(
        X,
        y,
        load_data_source,
        True,
        alphas,
        l1_ratio,
        folds,
        seed,
        rule,
        per_output,
        scoring,
        groups,
        **options,
    )
    return result


def cross_validate_with_source(
    X: Any,
    y: Any,
    load_source: Callable[..., DataSource],
    keeps_fold_coef: bool,
    /,
    alphas: Any = 100,
    l1_ratio: Any = None,
    folds: Any = 5,
    seed: int = 0,
    rule: str = "min",
    per_output: bool = False,
    scoring: Any = "deviance",
    groups: Any = None,
    **options: Any,
) -> tuple[CrossValidation, DataSource]:
    """Run `cross_validate` with a variant of `load_data_source`, and also return the source.

    Without `keeps_fold_coef`, memory is saved, but `fold_paths` have only their certificates, and
    `predictions` is None.
    """
    with validate_rank_options(options) as shared_arguments:
        alphas = validate_alphas(alphas)
        rule = scalars.validate_choice("rule", rule, RULES)
        per_output = scalars.validate_bool("per_output", per_output)
        seed = scalars.validate_non_negative_int("seed", seed)
        l1_ratios = None
        if l1_ratio is not None:
            l1_ratios = scalars.validate_unique_fractions("l1_ratio", l1_ratio)
        settings = Settings.from_options(options, cross_validate, allow_relax_list=True)
        if per_output and settings.joint:
            raise ValueError(
                "joint=True uses one alpha for all outputs, so it conflicts with per_output=True."
            )
        if per_output and settings.family == "multinomial":
            raise ValueError(
                "The classes of family='multinomial' share one alpha. Omit per_output."
            )
        scoring = Scoring.from_option(scoring, settings.create_family())
        if folds is None:
            raise TypeError("folds must be a count, a label for each row, or a splitter, not None.")
        fold_count = folds if np.isscalar(folds) else None  # Labels and splits differ by rank.
        shared_arguments += [alphas, rule, per_output, seed, l1_ratios, settings, fold_count]
        shared_arguments += [scoring.error_name, groups is None]
    source = load_source(
        X, y, settings, folds, seed, groups=groups, needs_rows=not scoring.is_squared_error
    )
    settings = settings.broadcast_to_features(source.feature_count, source.metadata)

    curves, paths = source.run_task(
        lambda: _run_search(
            source, settings, alphas, l1_ratios, per_output, scoring, keeps_fold_coef
        )
    )
    metadata = settings.attach_groups(source.metadata)
    for path in paths:
        path._metadata = metadata  # Under `group`, the paths have the metadata of rank 0.
    warn_if_unconverged(paths, settings.tol)
    full_path, *fold_paths = paths
    if not settings.intercept:
        attach_feature_std(full_path, source, FoldSplit())
        for fold, path in enumerate(fold_paths):
            attach_feature_std(path, source, FoldSplit(fold))

    output_count = len(full_path._statistics.y_mean)
    alpha_indices = np.broadcast_to(
        curves[full_path.l1_ratio].select_alpha_indices(rule), output_count
    )
    local_source = source.local_source if isinstance(source, DistributedSource) else source
    predictions = None
    if keeps_fold_coef and y is not None and isinstance(local_source, ArraySource):
        with limit_blas_threads():
            predictions = _predict_out_of_fold(
                local_source.rows, local_source.folds, fold_paths, alpha_indices
            )
    result = CrossValidation(
        curves,
        full_path,
        fold_paths,
        alpha_indices,
        predictions,
        source.metadata,
        per_output,
        scoring.error_name,
    )
    return result, source


def _run_search(
    source: DataSource,
    settings: Settings,
    alphas: int | FloatArray,
    l1_ratios: list[float] | None,
    per_output: bool,
    scoring: Scoring,
    keeps_fold_coef: bool,
) -> tuple[dict[float, ErrorCurve], list[Path]]:
    """Return the error curve of each l1_ratio, and the paths of the best one."""

    def build_initial_grid(problem: PenalizedProblem) -> FloatArray:
        if not isinstance(alphas, int):
            return alphas
        return build_geometric_grid(*compute_alpha_range(problem), alphas)

    with limit_blas_threads(), progress.show_progress(settings.progress):
        fold_models = FoldModels(source, settings, count_alphas(alphas))
        fold_models.keeps_coef = keeps_fold_coef
        best_run, curves = search_grid(
            fold_models,
            settings,
            l1_ratios or [compute_default_l1_ratio(fold_models.full_model, settings)],
            build_initial_grid,
            finish_run=extend_grid if isinstance(alphas, int) else None,
            per_output=per_output,
            scoring=scoring,
        )
    return curves, best_run.build_paths(source.metadata)


def _predict_out_of_fold(
    rows: ValidatedRows, folds: Folds, fold_paths: list[Path], alpha_indices: IndexArray
) -> FloatArray:
    """Return the (n, k) mean prediction of the folds that test each row, or NaN if none does."""
    row_count, output_count = rows.y.shape
    prediction_sums, test_counts = np.zeros((row_count, output_count)), np.zeros((row_count, 1))
    pass_count = ceil(len(folds) * output_count / _PREDICTIONS_PER_PASS)
    for fold_slice in split_range(len(folds), pass_count):
        fits = [path._build_fit(alpha_indices, None) for path in fold_paths[fold_slice]]
        coef = np.vstack([fit._coef for fit in fits])
        intercept = np.hstack([fit._intercept for fit in fits])
        predictions = compute_linear_predictor(rows.X, coef, intercept)
        predictions = predictions.reshape(row_count, len(fits), output_count)
        for fit_index, test_indices in enumerate(folds.test_indices[fold_slice]):
            values = predictions[test_indices, fit_index]
            if rows.offset is not None:
                values += rows.offset[test_indices]
            with np.errstate(over="ignore"):
                prediction_sums[test_indices] += rows.family.apply_inverse_link(values)
            test_counts[test_indices] += 1
    return prediction_sums / np.where(test_counts, test_counts, np.nan)
