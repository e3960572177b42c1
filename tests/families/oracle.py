"""Objectives and KKT conditions of every family, from raw data and with no code of Spectre's."""

import numpy as np
import pytest
import scipy.sparse
from scipy.special import xlogy

from tests.oracle import compute_penalty_arrays, require_data_file, to_dense_longdouble

FAMILIES = ["binomial", "multinomial", "poisson", "gamma", "tweedie", "cox"]
SEPARABLE_FAMILIES = ["binomial", "poisson", "gamma", "tweedie"]


def load_family_dataset(name):
    """Return `X`, `y` and the options `weights`, `offset` and `strata` that the dataset has."""
    with np.load(require_data_file(f"{name}.npz")) as data:
        if "indptr" in data:
            arrays = data["data"], data["indices"], data["indptr"]
            X = scipy.sparse.csr_array(arrays, tuple(data["shape"]))
        else:
            X = data["X"]
        columns = [data[key] for key in ("start", "time", "status") if key in data]
        options = {key: data[key] for key in ("weights", "offset", "strata") if key in data}
        return X, np.column_stack(columns) if columns else data["y"], options


def draw_target(family, eta, rng):
    """Draw `y` at the linear predictor `eta` (n, k). Every class occurs, and Cox times tie."""
    row_count = len(eta)
    if family == "multinomial":
        labels = (eta + rng.gumbel(size=eta.shape)).argmax(axis=1)
        labels[: eta.shape[1]] = np.arange(eta.shape[1])
        return labels
    if family == "cox":
        times = np.ceil(8 * rng.exponential(np.exp(-eta[:, 0]))) - 1
        events = (rng.random(row_count) < 0.7) | (np.arange(row_count) == 0)
        return np.column_stack([times, events])
    if family == "binomial":
        y = 1.0 * (rng.logistic(size=eta.shape) < eta)
        y[0], y[1] = 0, 1
    elif family == "poisson":
        y = 1.0 * rng.poisson(np.exp(eta))
        y[0] += 1
    else:
        y = rng.gamma(2, np.exp(eta) / 2)
        y[1:] *= (family == "gamma") | (rng.random(y[1:].shape) < 0.7)
    return y[:, 0] if y.shape[1] == 1 else y


def make_family_problem(family, row_count=80, feature_count=7, output_count=None, seed=0):
    """Generate a problem whose features have unequal means and scales."""
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((row_count, feature_count))
    output_count = output_count or (3 if family == "multinomial" else 1)
    eta = 0.6 * features[:, :4] @ rng.standard_normal((min(4, feature_count), output_count))
    X = features * rng.uniform(0.5, 2, feature_count) + rng.standard_normal(feature_count)
    return X, draw_target(family, eta, rng)


def compute_logsumexp(values, axis=None):
    maximum = values.max(axis, keepdims=True)
    return maximum + np.log(np.exp(values - maximum).sum(axis, keepdims=True))


def compute_cox_loss(y, eta, weights, ties="efron", strata=None):
    """Return half the summed partial deviance and its gradient, by listing each risk set."""
    start = y[:, 0] if y.shape[1] == 3 else np.full(len(y), -np.inf)
    stop, is_event = y[:, -2], (y[:, -1] == 1) & (weights > 0)
    strata = np.zeros(len(y)) if strata is None else np.asarray(strata)
    loss, gradient = -(weights * is_event) @ eta, -weights * is_event
    for stratum, time in sorted(set(zip(strata[is_event], stop[is_event], strict=True))):
        is_at_risk = (strata == stratum) & (start < time) & (time <= stop) & (weights > 0)
        is_tied = is_at_risk & is_event & (stop == time)
        count, total = is_tied.sum(), weights[is_tied].sum()
        for rank in range(count):
            fraction = 1 - rank / count if ties == "efron" else 1
            logs = (
                eta + np.log(np.where(is_at_risk, weights, 1) * np.where(is_tied, fraction, 1))
            )[is_at_risk]
            log_sum = compute_logsumexp(logs)[0]
            loss += total / count * (log_sum - np.log(total * fraction))
            gradient[is_at_risk] += total / count * np.exp(logs - log_sum)
    return loss, gradient


def compute_loss(family, y, eta, weights, tweedie_power=1.5, **cox_options):
    """Return half the summed deviance at `eta` (n, k), and its gradient (n, k)."""
    if family == "cox":
        loss, gradient = compute_cox_loss(np.asarray(y), eta[:, 0], weights, **cox_options)
        return loss, gradient[:, None]
    if family == "multinomial":
        y, logs = np.eye(eta.shape[1])[y], eta - compute_logsumexp(eta, axis=1)
        losses, gradients = -y * logs, np.exp(logs) - y
        return (weights @ losses).sum(), weights[:, None] * gradients
    y64 = np.asarray(y, float).reshape(eta.shape)
    y, power = y64.astype(eta.dtype), {"poisson": 1, "gamma": 2}.get(family, tweedie_power)
    eta = eta * (weights[:, None] > 0)
    if family == "gaussian":
        losses, gradients = (y - eta) ** 2 / 2, eta - y
    elif family == "binomial":
        entropy = xlogy(y64, y64) + xlogy(1 - y64, 1 - y64)
        losses = y * np.logaddexp(0, -eta) + (1 - y) * np.logaddexp(0, eta) + entropy
        gradients = np.exp(-np.logaddexp(0, -eta)) - y
    else:
        growth, decay = np.exp((2 - power) * eta), y * np.exp((1 - power) * eta)
        log_y, gradients = np.log(np.where(y > 0, y, 1)), growth - decay
        if power == 1:
            losses = growth - y + y * (log_y - eta)
        elif power == 2:
            losses = decay - 1 - log_y + eta
        else:
            constant = y ** (2 - power) / ((1 - power) * (2 - power))
            losses = decay / (power - 1) + growth / (2 - power) + constant
    return (weights @ losses).sum(), weights[:, None] * gradients


def evaluate_fit(
    fit,
    X,
    y,
    family,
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
    """Return the objective of `fit`, and its largest KKT violation for a standardized feature."""
    X = to_dense_longdouble(X)
    coef, bias = (
        to_dense_longdouble(fit.coef).reshape(-1, X.shape[1]).T,
        to_dense_longdouble(fit.intercept),
    )
    weights = np.ones(len(X), np.longdouble) if weights is None else to_dense_longdouble(weights)
    weights = weights / weights.sum()
    l1_weights, l2_weights, lower, upper = compute_penalty_arrays(
        X, weights, fit.alpha, fit.l1_ratio, standardize, penalty_factor, lower, upper
    )
    assert ((lower <= coef) & (coef <= upper)).all()
    has_intercept = intercept and family != "cox"
    assert has_intercept or not bias.any()
    eta = X @ coef + bias + (0 if offset is None else np.reshape(offset, (len(X), -1)))
    loss, row_gradients = compute_loss(family, y, eta, weights, **loss_options)
    norms = np.sqrt((coef**2).sum(1, keepdims=True)) if joint else abs(coef)
    objective = loss + (l1_weights * norms).sum() + (l2_weights * coef**2).sum() / 2

    if has_intercept or family == "cox":
        X = X - X[weights.argmax()]
        X = X - weights @ X
    excess = (
        -X.T @ row_gradients - (l2_weights + l1_weights / np.where(norms > 0, norms, np.inf)) * coef
    )
    excess[((coef >= upper) & (excess > 0)) | ((coef <= lower) & (excess < 0))] = 0
    sizes = np.sqrt((excess**2).sum(1, keepdims=True)) if joint else abs(excess)
    violations = np.maximum(sizes - l1_weights * (norms == 0), 0)
    violations /= np.maximum(np.sqrt((weights @ X**2)[:, None] + l2_weights), 1e-300)
    return float(objective), float(
        max(violations.max(), has_intercept * abs(row_gradients.sum(0)).max())
    )


def assert_optimal(fit, X, y, max_violation=1e-5, **options):
    """Assert that `fit` is certified, satisfies the KKT conditions, and has its true objective."""
    objective, violation = evaluate_fit(fit, X, y, **options)
    assert fit.converged
    assert violation <= max_violation
    roundoff = 1e-13 + 1e-16 * float(abs(fit.coef).max())  # That of a large linear predictor.
    assert fit.objective == pytest.approx(objective, rel=1e-9, abs=roundoff)
    assert 0 <= fit.gap <= 1e-6 * objective + 1e-12


def assert_gap_bounds_error(fit, optimal_fit, X, y, **options):
    """Assert that the gap of `fit` meets the default `tol` and bounds its excess objective."""
    objective, optimum = (evaluate_fit(each, X, y, **options)[0] for each in (fit, optimal_fit))
    assert fit.converged
    assert objective - optimum - 1e-13 <= fit.gap <= 1e-6 * objective + 1e-12
