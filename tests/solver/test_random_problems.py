"""Optimality and permutation invariance on seeded, ill-conditioned random problems."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import spectre
from tests.oracle import assert_optimal, assert_path_optimal, compute_max_alpha


def make_random_problem(seed):
    """Generate `(X, y, alpha, options)` with a random shape and feature structure."""
    rng = np.random.default_rng(seed)
    n_samples, n_features = int(np.exp(rng.uniform(1, 5.5))), int(np.exp(rng.uniform(0, 6.5)))
    X = rng.standard_t(3, (n_samples, n_features))
    X = rng.choice(
        [
            lambda: X,
            lambda: X.cumsum(axis=1),
            lambda: X[:, :1] + 10 ** rng.uniform(-7, 0) * X,
            lambda: X[:, rng.integers(max(1, n_features // 3), size=n_features)],
            lambda: 1.0 * (X > 1),
            lambda: X * 10 ** rng.uniform(-2, 2, n_features),
            lambda: X[:, :3] @ rng.standard_normal((min(n_features, 3), n_features)),
        ]
    )()
    coef = rng.standard_normal(n_features) * (rng.random(n_features) < 0.2)
    y = X @ coef + rng.choice([1e-3, 1]) * rng.standard_normal(n_samples)
    weights = None
    if rng.random() < 0.3:
        weights = rng.integers(3, size=n_samples) + (np.arange(n_samples) < 2)
    l1_ratio = rng.choice([0, 1e-3, 0.1, 0.5, 0.999, 1])
    alpha = max(compute_max_alpha(X, y, l1_ratio or 1), 1e-3) * 10 ** rng.uniform(-6, 0.2)
    options = {"l1_ratio": l1_ratio, "weights": weights, "intercept": bool(rng.random() < 0.8)}
    return X, y, alpha, options


@pytest.mark.parametrize("seed", range(300))
def test_fit_is_optimal_on_random_problem(seed):
    X, y, alpha, options = make_random_problem(seed)
    fit = spectre.fit(X, y, alpha, **options)
    assert_optimal(fit, X, y, options["weights"], options["intercept"])


@pytest.mark.parametrize("seed", range(300, 400))
def test_fit_path_is_optimal_on_random_problem(seed):
    X, y, _, options = make_random_problem(seed)
    y = np.column_stack([np.roll(y, shift) for shift in range([1, 1, 2, 6][seed % 4])])
    path = spectre.fit_path(scipy.sparse.csr_array(X) if seed % 3 == 0 else X, y, 25, **options)
    assert_path_optimal(path, X, y, options["weights"], options["intercept"])


@pytest.mark.parametrize("seed", range(20))
def test_fit_is_invariant_to_row_and_feature_order(seed):
    X, y, alpha, _ = make_random_problem(seed)
    rng = np.random.default_rng(seed)
    rows, features = rng.permutation(X.shape[0]), rng.permutation(X.shape[1])
    original, permuted = spectre.fit(X, y, alpha), spectre.fit(X[rows][:, features], y[rows], alpha)
    assert_allclose(permuted.coef, original.coef[features], atol=1e-6 * abs(original.coef).max())


@pytest.mark.parametrize("name", ["loose-tol", "bounds", "repeated"])
def test_joint_path_is_optimal_when_initial_solve_stalls(name):
    with np.load(Path(__file__).with_name(f"joint-{name}.npz")) as archive:
        options = {key: value if value.ndim else value.item() for key, value in archive.items()}
    X, y, alphas, l1_ratio = map(options.pop, ("X", "y", "alphas", "l1_ratio"))
    assert_path_optimal(
        spectre.fit_path(X, y, alphas, l1_ratio=l1_ratio, **options), X, y, **options
    )
