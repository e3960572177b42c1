"""The sparse-group objective and its proximal fixed point, computed from raw data."""

from contextlib import contextmanager

import numpy as np
import pytest

from spectre.solver import cost_model
from spectre.solver.groups import solver
from tests.families.oracle import FAMILIES, compute_loss, make_family_problem
from tests.oracle import compute_penalty_arrays, make_regression, to_dense_longdouble

ALL_FAMILIES = ["gaussian", *FAMILIES]
METHODS = ["default", "rows", "radial", "newton", "proximal", "support"]


@contextmanager
def force_method(name):
    """Make small problems use a method that the cost model selects only for large ones."""
    with pytest.MonkeyPatch.context() as patch:
        if name == "support":
            patch.setattr(solver, "_PRODUCT_COUNT", 0.01)
        if name in ("rows", "radial", "support"):
            patch.setattr("spectre.matrix.sparse._MAX_DENSE_SIZE", -np.inf)
            patch.setattr(cost_model, "should_use_group_gram", lambda *_: False)
        if name == "radial":
            patch.setattr(cost_model, "estimate_radial_step_cost", lambda _: 0.0)
        if name == "newton":
            patch.setattr(cost_model, "estimate_group_newton_cost", lambda *_: 0.0)
        if name == "proximal":
            patch.setattr(solver, "_MAX_BLOCK_SIZE", 0)
        yield


def make_problem(family, row_count=90, feature_count=12, output_count=None, seed=0):
    """Return `X`, `y`, and labels of groups that have unequal sizes and are not adjacent."""
    if family == "gaussian":
        X, y = make_regression(row_count, feature_count, output_count, seed)
    else:
        X, y = make_family_problem(family, row_count, feature_count, output_count, seed)
    sizes = np.resize([3, 1, 2, 6], feature_count)
    labels = np.arange(feature_count).repeat(sizes)[:feature_count]
    return X, y, np.random.default_rng(seed).permutation(labels)


def apply_prox(values, norm_weight, l1_weight, l2_weight, lower, upper):
    """Return the minimizer of `‖w − values‖² / 2` plus one group's penalty, within the bounds."""
    values = np.sign(values) * np.maximum(abs(values) - l1_weight, 0)
    low, high = 0, np.sqrt((values**2).sum())
    for _ in range(200 if high else 0):
        norm = (low + high) / 2
        values_at_norm = np.clip(values / (1 + l2_weight + norm_weight / norm), lower, upper)
        if high - low < 1e-18 * high:
            break
        low, high = (norm, high) if (values_at_norm**2).sum() > norm**2 else (low, norm)
    return values_at_norm if low else 0 * values


def evaluate_fit(
    fit,
    X,
    y,
    feature_groups=None,
    within_group_ratio=0.0,
    family="gaussian",
    weights=None,
    offset=None,
    intercept=True,
    standardize=False,
    penalty_factor=None,
    lower=None,
    upper=None,
    joint=False,
    **loss_options,
):
    """Return the objective of `fit`, and how far a proximal gradient step moves its predictions."""
    X = to_dense_longdouble(X)
    coef = to_dense_longdouble(fit.coef).reshape(-1, X.shape[1]).T
    weights = np.ones(len(X), np.longdouble) if weights is None else to_dense_longdouble(weights)
    weights = weights / weights.sum()
    scales = compute_penalty_arrays(X, weights, 1, 1, standardize, None, None, None)[0]
    lower, upper = compute_penalty_arrays(
        X, weights, 1, 1, standardize, penalty_factor, lower, upper
    )[2:]
    assert ((lower <= coef) & (coef <= upper)).all()
    eta = X @ coef + to_dense_longdouble(fit.intercept)
    eta += 0 if offset is None else np.reshape(offset, (len(X), -1))
    objective, row_gradients = compute_loss(family, y, eta, weights, **loss_options)
    distance = (intercept and family != "cox") * abs(row_gradients.sum(0)).max()
    if intercept or family == "cox":
        X = X - X[weights.argmax()]
        X = X - weights @ X

    labels = np.arange(X.shape[1]) if feature_groups is None else np.asarray(feature_groups)
    factors = np.broadcast_to(1.0 if penalty_factor is None else penalty_factor, len(labels))
    gradient, ratio = X.T @ row_gradients, within_group_ratio
    output_sets = [slice(None)] if joint else [slice(i, i + 1) for i in range(coef.shape[1])]
    for label in set(labels.tolist()):
        rows = (labels == label) & (lower < upper)[:, 0]
        if not rows.any():
            continue
        strength, size = fit.alpha * factors[rows][0], np.count_nonzero(labels == label)
        l1, l2 = strength * fit.l1_ratio, strength * (1 - fit.l1_ratio)
        group_weights = np.array([l1 * (1 - ratio) * size**0.5, l1 * ratio, l2])
        curvature = (weights @ (X[:, rows] / scales[rows].T) ** 2).sum() + l2 + 1e-300
        for outputs in output_sets:
            w = coef[rows, outputs] * scales[rows]
            objective += group_weights @ [np.sqrt((w**2).sum()), abs(w).sum(), (w**2).sum() / 2]
            point = w - gradient[rows, outputs] / scales[rows] / curvature
            bounds = lower[rows] * scales[rows], upper[rows] * scales[rows]
            step = apply_prox(point, *group_weights / curvature, *bounds) - w
            distance = max(distance, abs(step).max() * np.sqrt(curvature))
    return float(objective), float(distance)


def assert_optimal(fit, X, y, max_distance=1e-5, **options):
    """Assert that `fit` is certified, is a proximal fixed point, and has its true objective."""
    objective, distance = evaluate_fit(fit, X, y, **options)
    assert fit.converged
    assert distance <= max_distance
    assert fit.objective == pytest.approx(objective, rel=1e-9, abs=1e-13)
    assert 0 <= fit.gap <= 1e-6 * objective + 1e-12
