"""Test data and an optimality check in long double that shares no code with Spectre."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

EPS = np.finfo(float).eps
DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


def require_data_file(name):
    """Return the path of the data file `name`, or skip the test if it is missing."""
    if not (DATA_DIRECTORY / name).exists():
        pytest.skip(f"{name} is not in {DATA_DIRECTORY}")
    return DATA_DIRECTORY / name


def load_dataset(name):
    """Load `(X, y)` of the real dataset `name`."""
    with np.load(require_data_file(f"{name}.npz")) as data:
        if "indptr" in data:
            csr_arrays = data["data"], data["indices"], data["indptr"]
            return scipy.sparse.csr_array(csr_arrays, tuple(data["shape"])), data["y"]
        return data["X"], data["y"]


def make_regression(row_count=60, feature_count=8, output_count=None, seed=0):
    """Generate a small, well-conditioned problem whose features have unequal means and scales."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, feature_count)) * rng.uniform(
        0.5, 2, feature_count
    ) + rng.standard_normal(feature_count)
    coef = (
        rng.standard_normal((feature_count, output_count or 1))
        * (np.arange(feature_count) % 2 == 0)[:, None]
    )
    y = X[:, :20] @ coef[:20] + 3 + 0.5 * rng.standard_normal((row_count, output_count or 1))
    return X, y if output_count else y[:, 0]


def to_dense_longdouble(values):
    """Convert an array, sparse matrix or tensor to a dense long double array."""
    values = values.cpu() if hasattr(values, "cpu") else values
    values = values.to_dense() if hasattr(values, "to_dense") else values
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values, np.longdouble)


def make_sparse_regression(
    row_count=200, feature_count=300, density=0.05, output_count=None, seed=0
):
    """Generate CSR data like word counts: some features are frequent, and many rare or all zero."""
    rng = np.random.default_rng(seed)
    densities = np.minimum(density * rng.exponential(size=feature_count) ** 2, 0.9)
    X = scipy.sparse.csr_array(
        (rng.random((row_count, feature_count)) < densities)
        * rng.integers(1, 4, (row_count, feature_count))
        * 1.0
    )
    y = (
        X @ rng.standard_normal((feature_count, output_count or 1))
        + 3
        + rng.standard_normal((row_count, output_count or 1))
    )
    return X, y if output_count else y[:, 0]


def compute_penalty_arrays(
    X, normalized_weights, alpha, l1_ratio, standardize, penalty_factor, lower, upper
):
    """Return the L1 weight, L2 weight, lower bound and upper bound of each feature, as (p, 1).

    `v` holds the sample weights, normalized to sum to 1.
    """
    n_features = X.shape[1]
    factors, lower, upper = (
        np.full(n_features, default if value is None else value, float)
        for value, default in ((penalty_factor, 1), (lower, -np.inf), (upper, np.inf))
    )
    weighted_rows = X[normalized_weights > 0]
    scales = np.ones(n_features)
    if standardize:
        scales = np.sqrt(normalized_weights @ (X - normalized_weights @ X) ** 2) * (
            weighted_rows != weighted_rows[0]
        ).any(0)
    is_excluded = np.isinf(factors) | (scales == 0)
    factors[is_excluded] = lower[is_excluded] = upper[is_excluded] = 0
    l1_weights = alpha * l1_ratio * factors * scales
    l2_weights = alpha * (1 - l1_ratio) * factors * scales**2
    return [array[:, None] for array in (l1_weights, l2_weights, lower, upper)]


def compute_reference_gap(
    X,
    y,
    coef,
    bias,
    alpha,
    l1_ratio,
    weights=None,
    intercept=True,
    standardize=False,
    penalty_factor=None,
    lower=None,
    upper=None,
    joint=False,
    compute_gap=True,
):
    """Return the objective, the duality gap and the null model's objective, for each output.

    The dual value is the maximum of three lower bounds: the dual of the lasso on data augmented
    with the L2 term, the dual of the lasso without the L2 term, and the Fenchel dual of the full
    penalty. Active bounds contribute Lagrange multipliers. With `compute_gap=False`, the gap is
    inf.
    """
    X, y = to_dense_longdouble(X), to_dense_longdouble(y).reshape(len(y), -1)
    coef = to_dense_longdouble(coef).reshape(y.shape[1], -1).T
    weights = np.ones(len(X), np.longdouble) if weights is None else to_dense_longdouble(weights)
    weights = weights / weights.sum()
    l1_weights, l2_weights, lower, upper = compute_penalty_arrays(
        X, weights, alpha, l1_ratio, standardize, penalty_factor, lower, upper
    )
    assert ((lower <= coef) & (upper >= coef)).all()

    def compute_norms(values):
        return np.sqrt((values**2).sum(1, keepdims=True)) if joint else abs(values)

    def sum_if_joint(values):
        return values.sum(keepdims=True) if joint else values

    l2_term = sum_if_joint((l2_weights * coef**2).sum(0))
    loss = sum_if_joint(weights @ (y - X @ coef - to_dense_longdouble(bias)) ** 2) / 2
    primal = loss + (l1_weights * compute_norms(coef)).sum(0) + l2_term / 2
    if intercept:
        X, y = X - X[weights.argmax()], y - weights @ y
        X -= weights @ X
    null_objective = np.asarray(sum_if_joint(weights @ y**2) / 2, float)
    if not compute_gap:  # Far from the optimum, the dual point below may be infeasible.
        return np.asarray(primal, float), np.array(np.inf), null_objective

    # Dual feasibility requires a residual orthogonal to the unpenalized features inside the bounds.
    residual, is_unpenalized = y - X @ coef, l1_weights + l2_weights == 0
    sqrt_weights = np.sqrt(weights)
    for output in range(y.shape[1] * is_unpenalized.any()):
        is_unconstrained = (is_unpenalized & (lower < coef) & (upper > coef))[:, output]
        basis = X[:, is_unconstrained]
        basis = basis / np.maximum(np.sqrt(weights @ basis**2), 1e-300)
        weighted_basis = np.float64(sqrt_weights[:, None] * basis)
        for _ in range(2):
            weighted_residual = np.float64(sqrt_weights * residual[:, output])
            residual[:, output] -= basis @ np.linalg.lstsq(weighted_basis, weighted_residual)[0]
    negative_gradient = X.T @ (weights[:, None] * residual)
    penalty_gradient = (l1_weights / np.maximum(compute_norms(coef), 1e-300) + l2_weights) * coef
    kkt_residual = negative_gradient - penalty_gradient
    is_bound_active = ((upper <= coef) & (kkt_residual > 0)) | (
        (lower >= coef) & (kkt_residual < 0)
    )
    multipliers = np.where(is_bound_active, kkt_residual, 0)
    negative_gradient -= multipliers
    gradient_scales = np.sqrt(np.outer(weights @ X**2, weights @ y**2))
    assert (abs(negative_gradient) * is_unpenalized <= 1e-9 * gradient_scales).all()
    linear_term = sum_if_joint(weights @ (residual * y) - (multipliers * coef).sum(0))
    rss = sum_if_joint(weights @ residual**2)

    def compute_dual_scale(gradient):
        """Return the largest factor up to 1 that scales `gradient` to within `l1_weights`."""
        norms = compute_norms(gradient)
        is_feasible = is_unpenalized | (norms <= l1_weights)
        return np.where(is_feasible, 1, l1_weights / np.maximum(norms, 1e-300)).min(0)

    scale = compute_dual_scale(negative_gradient - l2_weights * coef)
    dual = scale * linear_term - scale**2 / 2 * (rss + l2_term)
    scale = compute_dual_scale(negative_gradient)
    dual = np.maximum(dual, scale * linear_term - scale**2 / 2 * rss)
    if l2_weights.any():
        thresholded = np.maximum(compute_norms(negative_gradient) - l1_weights, 0)
        conjugate = thresholded**2 / np.where(is_unpenalized, np.inf, 2 * l2_weights)
        dual = np.maximum(dual, linear_term - rss / 2 - conjugate.sum(0))
    return np.asarray(primal, float), np.asarray(primal - dual, float), null_objective


def assert_optimal(fit, X, y, weights=None, intercept=True, tol=1e-6, **options):
    """Assert that `fit` is optimal to the relative gap `tol`, and reports its true objective."""
    primal, gap, null_objective = compute_reference_gap(
        X, y, fit.coef, fit.intercept, fit.alpha, fit.l1_ratio, weights, intercept, **options
    )
    roundoff_bound = 1000 * EPS * null_objective + 1e-25
    assert fit.converged
    assert (gap <= tol * primal + roundoff_bound).all(), (gap, primal)
    assert fit.objective == pytest.approx(primal.sum(), rel=1e-8, abs=roundoff_bound.sum())
    assert 0 <= fit.gap <= (tol * primal + roundoff_bound).sum()


def assert_path_optimal(path, X, y, *arguments, **options):
    X = to_dense_longdouble(X)
    for fit in path:
        assert_optimal(fit, X, y, *arguments, **options)


def compute_max_alpha(X, y, l1_ratio=1.0):
    """Return the smallest alpha at which all coefficients are zero."""
    return float(abs(to_dense_longdouble(X).T @ (y - y.mean(0))).max() / (len(y) * l1_ratio))


def fit_sklearn_reference(X, y, alpha, l1_ratio=0.5, weights=None, intercept=True):
    """Fit scikit-learn's `ElasticNet` with `tol=1e-14`."""
    from sklearn.linear_model import ElasticNet

    model = ElasticNet(alpha, l1_ratio=l1_ratio, fit_intercept=intercept, tol=1e-14, max_iter=10**6)
    return model.fit(np.asarray(X, float), np.asarray(y, float), sample_weight=weights)
