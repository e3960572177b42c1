"""`spectre.stability_selection` (Meinshausen and Bühlmann, 2010)."""

from dataclasses import replace
from math import ceil, isqrt
from typing import Any, Unpack

import numpy as np

from spectre.alpha_grid import build_alpha_grid, validate_alphas
from spectre.data.loading import load_rows
from spectre.data.row_groups import validate_groups
from spectre.fitting import build_host_problem, explain_degenerate_target, validate_target_mean
from spectre.inputs import scalars
from spectre.inputs.options import Options, Settings, document_options
from spectre.inputs.placement import reassign_small_rows
from spectre.inputs.quadratic_models import build_row_model, build_validated_model
from spectre.inputs.rows import ValidatedRows
from spectre.results.stability import Stability
from spectre.runtime import progress
from spectre.runtime.devices import DeviceMemoryGuard
from spectre.runtime.distributed import GROUP_OPTIONS_HELP
from spectre.runtime.threads import limit_blas_threads, raise_if_cancelled, run_parallel
from spectre.runtime.types import FloatArray, IndexArray
from spectre.selection.fold_models import MIN_WEIGHT_FACTOR
from spectre.selection.grid_search import compute_default_l1_ratio, estimate_parallel_cost
from spectre.solver import entry_order, entry_order_kernel
from spectre.solver.solution import deduplicate_alphas
from spectre.subproblem.base import QuadraticModel

# `entry_order_kernel` is faster, but needs a transposed copy of `X`. This limits the copy's
# elements.
_MAX_COPY_SIZE = 2**22
_DEFAULT_OPTIONS = {"standardize": True}


@document_options(**_DEFAULT_OPTIONS)
def stability_selection(
    X: Any,
    y: Any = None,
    alphas: Any = 100,
    *,
    l1_ratio: float | None = None,
    subsamples: int = 200,
    groups: Any = None,
    false_positives: float = 1.0,
    seed: int = 0,
    **options: Unpack[Options],
) -> Stability:
    """Select the features that enter the path early on most random subsamples of the rows.

    Each subsample has half of the rows, and records the first `q` of the `p` penalized features to
    enter its path. A feature is selected if its frequency over the subsamples is at least
    `(1 + q² / (p × false_positives)) / 2` (Meinshausen and Bühlmann, 2010).

    Parameters
    ----------
    X : array-like, sparse matrix, tensor or table of shape (n_samples, n_features)
        Training data. Batches and `Moments` are not supported.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        Target values, as in `fit`.
    alphas : int or array-like of shape (n_alphas,), default=100
        The grid of each subsample's path, as in `fit_path`.
    l1_ratio : float, default=None
        Weight of the L1 term in the penalty, above 0. None has the same meaning as in
        `cross_validate`.
    subsamples : int, default=200
        Number of subsamples.
    groups : array-like of shape (n_samples,), default=None
        An id for each row. Each subsample then has all rows of half of the ids.
    false_positives : float, default=1.0
        Upper bound on the expected number of falsely selected features.
    seed : int, default=0
        Seed for drawing the subsamples.
    {options}

    Returns
    -------
    Stability
        Each feature's selection `frequency`, the `threshold`, and the `selected` indices.

    Notes
    -----
    Here `max_features` sets `q`. By default `q = √(0.8 × p × false_positives)`, and at most a
    quarter of the number of rows. `relax` and `group` raise ValueError. With `feature_groups`,
    `p`, `q` and `false_positives` count groups.

    With `standardize=False`, features of large variance enter first regardless of `y`, and the
    bound on false positives does not hold.

    Examples
    --------
    >>> import numpy as np
    >>> import spectre
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 50))
    >>> y = 2 * X[:, 3] - X[:, 7] + 0.1 * rng.normal(size=100)
    >>> spectre.stability_selection(X, y, subsamples=50).selected
    array([3, 7])
    """
    settings = Settings.from_options({**_DEFAULT_OPTIONS, **options}, stability_selection)
    alphas = validate_alphas(alphas)
    false_positives = scalars.validate_positive("false_positives", false_positives)
    subsamples = scalars.validate_positive_int("subsamples", subsamples)
    seed = scalars.validate_non_negative_int("seed", seed)
    if l1_ratio is not None and scalars.validate_fraction("l1_ratio", l1_ratio) == 0:
        raise ValueError("With l1_ratio=0 all features enter at once. Use an l1_ratio above 0.")
    if settings.relax:
        raise ValueError("relax does not affect which features enter a path. Omit relax.")
    if settings.group is not None:
        raise ValueError(
            "stability_selection needs all rows in one process. Omit group. " + GROUP_OPTIONS_HELP
        )
    if y is None:
        raise ValueError("The target is missing. stability_selection takes X and y, not batches.")
    rows = reassign_small_rows(load_rows(X, y, settings).encode_classes())
    group_indices = np.arange(len(rows.y))
    if groups is not None:
        group_indices = np.unique(validate_groups(groups, rows), return_inverse=True)[1]
    used_groups = np.unique(group_indices[rows.row_weights > 0])
    if groups is not None and len(used_groups) < 4:
        raise ValueError(f"stability_selection needs at least 4 groups, not {len(used_groups)}.")
    settings = settings.broadcast_to_features(rows.X.shape[1], rows.metadata)
    with (
        DeviceMemoryGuard(),
        limit_blas_threads(),
        progress.show_progress(settings.progress, subsamples, "subsample"),
    ):
        full_model = build_validated_model(rows, settings.intercept)
        validate_target_mean(full_model, settings)
        l1_ratio = (
            compute_default_l1_ratio(full_model, settings) if l1_ratio is None else float(l1_ratio)
        )
        penalty = settings.build_model_penalty(full_model, l1_ratio)
        unpenalized_indices = penalty.unpenalized_indices
        labels = np.arange(full_model.feature_count)
        if settings.feature_groups:
            labels = settings.feature_groups.indices
        sizes = np.bincount(labels, penalty.is_allowed & (penalty.l1_weights > 0))
        entry_count, threshold = _compute_entry_count_and_threshold(
            int(np.count_nonzero(sizes)),
            int(np.count_nonzero(rows.row_weights)),
            settings.max_features,
            false_positives,
        )
        # A path that selects more features than this has more than `entry_count` groups.
        max_features = int(np.sort(sizes)[-entry_count:].sum()) + len(unpenalized_indices)
        settings = replace(settings, max_features=max_features)
        row_weights, full_mean = rows.row_weights, full_model.statistics.x_mean
        is_plain = not (len(unpenalized_indices) or settings.feature_groups)
        X_transposed = _copy_for_kernel(rows, full_model) if is_plain else None

        def find_subsample_entries(subsample_index: int) -> IndexArray:
            raise_if_cancelled()
            rng = np.random.default_rng([seed, subsample_index])
            is_drawn = np.zeros(len(row_weights))
            is_drawn[rng.choice(used_groups, len(used_groups) // 2, replace=False)] = 1.0
            weights = row_weights * is_drawn[group_indices]
            with progress.suspend_progress():
                model = build_row_model(rows, weights, settings.intercept)
                if explain_degenerate_target(model, settings):
                    weights = np.maximum(weights, MIN_WEIGHT_FACTOR * row_weights)
                    model = build_row_model(rows, weights, settings.intercept)
                problem = build_host_problem(model, settings, l1_ratio, alphas)
                grid, _ = deduplicate_alphas(build_alpha_grid(alphas, problem))
                entries = None
                if X_transposed is not None and grid.all():
                    mean_shift = model.statistics.x_mean - full_mean
                    sqrt_weights, target = np.sqrt(weights / weights.sum()), model.get_target()[0]
                    entries = entry_order_kernel.find_first_entries(
                        problem, X_transposed, mean_shift, sqrt_weights, target, grid, entry_count
                    )
                if entries is None:
                    entries = entry_order.find_first_entries(
                        problem, labels, grid, entry_count, settings.tol
                    )
            progress.advance_progress(1)
            return entries

        cost = estimate_parallel_cost(full_model, subsamples)
        entries_by_subsample = run_parallel(find_subsample_entries, range(subsamples), cost)
    counts = np.bincount(np.concatenate(entries_by_subsample), minlength=len(sizes))
    frequency = counts[labels] / subsamples
    frequency[unpenalized_indices] = 1.0
    return Stability(
        threshold,
        entry_count,
        subsamples,
        rows.metadata.feature_names,
        frequency,
        rows.metadata.array_spec,
        settings.feature_groups,
    )


def _copy_for_kernel(rows: ValidatedRows, model: QuadraticModel) -> FloatArray | None:
    """Return the centered (p, n) transpose of `X` for `entry_order_kernel`, if that applies."""
    if not isinstance(rows.X, np.ndarray) or rows.X.size > _MAX_COPY_SIZE or model.output_count > 1:
        return None
    if rows.device or not rows.family.is_quadratic:
        return None
    X_transposed: FloatArray = np.subtract(rows.X.T, model.statistics.x_mean[:, None], order="C")
    return X_transposed


def _compute_entry_count_and_threshold(
    penalized_count: int, row_count: int, max_features: int | None, false_positives: float
) -> tuple[int, float]:
    """Return `q`, the number of features that each subsample records, and the threshold."""
    if row_count < 4:
        raise ValueError(
            f"stability_selection needs at least 4 rows with positive weight, not {row_count}."
        )
    if not penalized_count:
        raise ValueError("penalty_factor, lower and upper leave no penalized feature to select.")
    if max_features is None:
        entry_count = isqrt(int(0.8 * penalized_count * false_positives))
        entry_count = max(1, min(entry_count, row_count // 4))
    else:
        entry_count = scalars.validate_positive_int("max_features", max_features)
    threshold = (1 + entry_count**2 / (penalized_count * false_positives)) / 2
    if threshold > 1:
        max_entry_count = isqrt(int(penalized_count * false_positives))
        alternative = f", or lower max_features to {max_entry_count}" if max_entry_count else ""
        min_false_positives = ceil(100 * entry_count**2 / penalized_count) / 100
        raise ValueError(
            f"With max_features={entry_count}, false_positives={false_positives:g} and "
            f"{penalized_count} penalized features, the frequency threshold is {threshold:.6g}, "
            f"above 1. Raise false_positives to {min_false_positives:.2f} or more{alternative}."
        )
    return entry_count, threshold
