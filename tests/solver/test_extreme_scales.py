"""Feature scales of 1e±12, timestamps and dependent unpenalized features.

`CASES=100000 pytest tests/solver/test_extreme_scales.py` is the long run, on fresh seeds.
"""

import os
import secrets
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse

import spectre
from tests.oracle import EPS, compute_penalty_arrays

CASE_COUNT = int(os.environ.get("CASES", "0"))
FIRST_SEED = secrets.randbelow(2**40) if CASE_COUNT else 0
CASES_PER_TEST = 100


@dataclass(frozen=True)
class Case:
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    alpha: float
    l1_ratio: float
    options: dict
    route: str

    def compute_fit(self):
        X, y, options = self.X, self.y, {"l1_ratio": self.l1_ratio, **self.options}
        if self.route == "moments":
            moments = spectre.Moments()
            for rows in np.array_split(np.arange(len(y)), 2):
                moments.update(X[rows], y[rows], self.weights[rows])
            return spectre.fit(moments, None, self.alpha, **options)
        X = scipy.sparse.csr_array(X) if self.route == "sparse" else X
        if self.route == "path":
            alphas = self.alpha * np.array([30, 3, 1])
            return spectre.fit_path(X, y, alphas, weights=self.weights, **options)[-1]
        return spectre.fit(X, y, self.alpha, weights=self.weights, **options)


def generate_case(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(5, 80))
    feature_count = int(rng.integers(4, 24)) * rng.choice([1, 1, 1, 1, 1, 7])
    output_count = rng.choice([1, 1, 3])
    X = rng.normal(size=(row_count, feature_count))
    if rng.random() < 0.5:
        X = X[:, :1] + 10 ** rng.uniform(-6, 0) * X
    X *= 10 ** (rng.choice([0, 3, 12]) * rng.uniform(-1, 1, feature_count))
    penalty_factor = np.ones(feature_count)
    if rng.random() < 0.4:  # Timestamps: start + duration == end, exactly.
        start, duration = rng.integers([[3e7], [10 ** rng.uniform(1, 7)]], size=(2, row_count))
        unit, origin = rng.choice([(2.0**30, 1.7e18), (1.0, 1.7e9), (1.0, 1.7e12)])
        X[:, :3] = np.c_[origin + start * unit, origin + (start + duration) * unit, duration * unit]
        penalty_factor[:3] = rng.choice([0, 1])
    if rng.random() < 0.4:  # A full set of indicators, which sum to the intercept.
        X[:, -3:] = np.eye(3)[rng.integers(3, size=row_count)]
        penalty_factor[-3:] = rng.choice([0, 0, 1])
    if rng.random() < 0.3:  # A multiple of another feature.
        pair = rng.choice(feature_count, 2, replace=False)
        X[:, pair[0]] = X[:, pair[1]] * 2.0 ** rng.integers(-30, 30)
        penalty_factor[pair] = rng.choice([0, 1])
    standardized = (X - X.mean(axis=0)) / np.where(X.std(axis=0), X.std(axis=0), 1)
    y = standardized @ (
        rng.normal(size=(feature_count, output_count)) * (rng.random((feature_count, 1)) < 0.4)
    )
    y += rng.choice([1, 1e-3]) * rng.normal(size=y.shape) + rng.normal()
    options = {
        "intercept": bool(rng.random() < 0.8),
        "standardize": bool(rng.random() < 0.2),
        "joint": bool(rng.random() < 0.5),
        "penalty_factor": penalty_factor,
        "lower": rng.choice([0, -0.2, -np.inf], feature_count) if rng.random() < 0.2 else None,
    }
    weights = rng.integers(3, size=row_count) + (np.arange(row_count) < 3)
    return Case(
        X,
        y,
        weights if rng.random() < 0.3 else np.ones(row_count),
        0.0 if rng.random() < 0.1 else 10 ** rng.uniform(-10, 1),
        rng.choice([0, 0.5, 1]),
        options,
        rng.choice(["dense", "dense", "path", "sparse", "moments"]),
    )


class Reference:
    """The objective from raw data in long double, and an independent way to lower it."""

    def __init__(self, case):
        X, y = case.X.astype(np.longdouble), case.y.astype(np.longdouble)
        self.weights = case.weights.astype(np.longdouble) / case.weights.sum()
        self.is_joint, options = case.options["joint"], case.options
        self.l1, self.l2, self.lower, _ = compute_penalty_arrays(
            X - X[0],
            self.weights,
            case.alpha,
            case.l1_ratio,
            options["standardize"],
            options["penalty_factor"],
            options["lower"],
            None,
        )
        # Centering in two steps keeps the digits that a large mean would cancel.
        self.origin = X[0] * options["intercept"]
        self.x_offset = self.weights @ (X - self.origin) * options["intercept"]
        self.y_mean = self.weights @ y * options["intercept"]
        sqrt_weights = np.sqrt(self.weights)[:, None]
        self.Z = sqrt_weights * (X - self.origin - self.x_offset)
        self.target = sqrt_weights * (y - self.y_mean)
        self.column_norms = np.sqrt((self.Z**2).sum(axis=0))
        self.is_free = self.column_norms > 0
        if options["standardize"]:
            self.is_free &= (X[0] != X)[case.weights > 0].any(axis=0)
        self.null_objective = float((self.target**2).sum() / 2)

    def compute_norms(self, coef):
        return np.sqrt((coef**2).sum(axis=1, keepdims=True)) if self.is_joint else abs(coef)

    def compute_objective(self, coef, intercept=None):
        """`coef` is (p, k). Without `intercept`, the optimal one is used."""
        objective = ((self.target - self.Z @ coef) ** 2).sum() / 2
        objective += (self.l1 * self.compute_norms(coef)).sum() + (self.l2 * coef**2).sum() / 2
        if intercept is not None:
            error = intercept + self.origin @ coef + self.x_offset @ coef - self.y_mean
            objective += (error**2).sum() / 2
        return float(objective)

    def improve_coef(self, coef):
        """Take reweighted ridge steps by SVD, on the support and then with the KKT violators."""
        for adds_violators in (False, True, True):
            gradient = self.Z.T @ (self.target - self.Z @ coef)
            norms = np.broadcast_to(self.compute_norms(coef), coef.shape)
            lengths = np.maximum(np.where(norms > 0, norms, self.compute_norms(gradient)), 1e-300)
            slopes = self.l1 * np.where(norms > 0, coef, gradient) / lengths + self.l2 * coef
            is_violator = adds_violators & (self.compute_norms(gradient) > self.l1)
            is_active = ((norms > 0) | is_violator) & ((coef > self.lower) | (gradient > slopes))
            step = np.zeros_like(coef)
            for i, mask in enumerate((is_active & self.is_free[:, None]).T):
                if mask.any():
                    scales = np.sqrt(self.column_norms[mask] ** 2 + self.l2[mask, 0])
                    stacked = np.vstack([self.Z[:, mask], np.diag(np.sqrt(self.l2[mask, 0]))])
                    _, values, vectors = np.linalg.svd(np.float64(stacked / scales), False)
                    root = vectors[values > 1e-10] / values[values > 1e-10, None] / scales
                    step[mask, i] = root.T @ (root @ (gradient - slopes)[mask, i])
            candidates = (np.maximum(coef + length * step, self.lower) for length in (1, 0.1, 1e-3))
            coef = min([coef, *candidates], key=self.compute_objective)
        return coef


def check_case(seed):
    """Assert the contract on one case, and return whether its fit is certified."""
    case = generate_case(seed)
    reference = Reference(case)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = case.compute_fit()
    assert {warning.category for warning in caught} <= {spectre.ConvergenceWarning}, seed
    assert fit.converged or caught, seed
    coef = fit.coef.T.astype(np.longdouble)
    assert (coef >= reference.lower).all(), seed
    objective = reference.compute_objective(coef, fit.intercept)
    roundoff = 1000 * EPS * reference.null_objective
    assert objective <= reference.null_objective + roundoff, seed

    improved = reference.improve_coef(coef)
    # A gradient within 16 eps of its largest possible size counts as zero: see docs/solver.md.
    distance = float((reference.column_norms @ abs(improved - coef)).sum())
    magnitude = float((reference.column_norms @ abs(coef)).sum())
    gradient_scale = np.sqrt(2 * reference.null_objective)
    if case.route == "moments":  # Their gradient is a difference of terms of this size.
        gradient_scale += magnitude
    roundoff += 16 * EPS * gradient_scale * distance
    roundoff += float(np.finfo(np.longdouble).eps) * magnitude * np.sqrt(2 * objective)
    assert objective - reference.compute_objective(improved) <= fit.gap + roundoff, seed
    if fit.converged:
        assert fit.objective == pytest.approx(objective, rel=1e-5, abs=fit.gap + roundoff), seed
        assert fit.gap <= 2e-6 * reference.null_objective, seed
    return fit.converged


@pytest.mark.parametrize(
    "seed", [258, 939, 10569, 11795, 12513, 15960, 17054, 102331, 112764, 171661, 179376]
)
def test_contract_holds_on_seeds_of_known_hard_cases(seed):
    check_case(seed)


@pytest.mark.parametrize("block", range(CASE_COUNT // CASES_PER_TEST or 4))
def test_gap_bounds_the_excess_and_no_fit_is_worse_than_the_null_model(block):
    seeds = FIRST_SEED + CASES_PER_TEST * block + np.arange(CASES_PER_TEST)
    assert np.mean([check_case(seed) for seed in seeds.tolist()]) >= 0.8
