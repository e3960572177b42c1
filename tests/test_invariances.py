"""Property tests over input containers, options and interfaces.

`CASES=100000 pytest tests/test_invariances.py` runs that many cases with a random seed.
"""

import copy
import os
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import spectre
from spectre.parametric import ElasticLinear
from spectre.sklearn import ElasticNet
from tests.oracle import EPS, compute_max_alpha, compute_reference_gap

CASE_COUNT, TEST_COUNT = int(os.environ.get("CASES", "0")), 4
property_settings = settings(
    max_examples=CASE_COUNT // TEST_COUNT or 150,
    derandomize=not CASE_COUNT,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

FEATURE_STRUCTURES = {
    "heavy tails": lambda X, rng: X,
    "random walk": lambda X, rng: X.cumsum(axis=1),
    "nearly collinear": lambda X, rng: X[:, :1] + 1e-3 * X,
    "duplicated": lambda X, rng: X[:, rng.integers(1 + X.shape[1] // 3, size=X.shape[1])],
    "binary": lambda X, rng: 1.0 * (X > 1),
    "unequal scales": lambda X, rng: X * 10 ** rng.uniform(-2, 2, X.shape[1]),
    "some constant": lambda X, rng: np.where(rng.random(X.shape[1]) < 0.3, 0.1, X),
}
CONTAINERS = {
    "row-major": np.array,
    "column-major": lambda X: np.array(X, order="F"),
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "float32": lambda X: X.astype(np.float32) if (X.astype(np.float32) == X).all() else X.copy(),
    "csr": scipy.sparse.csr_array,
    "csc": scipy.sparse.csc_matrix,
    "coo": scipy.sparse.coo_array,
    "tensor": torch.tensor,
    "sparse tensor": lambda X: torch.tensor(X).to_sparse(),
    "pandas": pd.DataFrame,
    "polars": lambda X: pl.DataFrame(X, orient="row"),
    "arrow": lambda X: pa.table({f"x{index}": column for index, column in enumerate(X.T)}),
}


@dataclass(frozen=True)
class Case:
    """A problem, the container type of its `X`, and the interface that solves it."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    alpha: float
    l1_ratio: float
    options: dict
    container: str
    interface: str

    @property
    def fit_options(self):
        return {"l1_ratio": self.l1_ratio, **self.options}

    def evaluate_solution(self, coef, intercept, compute_gap=False):
        """Return the oracle's objective and duality gap, and a bound on their round-off error."""
        arguments = coef, intercept, self.alpha, self.l1_ratio, self.weights
        objective, gap, null_objective = compute_reference_gap(
            self.X, self.y, *arguments, **self.options, compute_gap=compute_gap
        )
        return objective.sum(), gap.sum(), 1000 * EPS * null_objective.sum() + 1e-25

    def build_inputs(self):
        """Return copies of `X`, `y` and `weights`, with `X` converted to the container type."""
        return CONTAINERS[self.container](self.X), self.y.copy(), copy.copy(self.weights)

    def fit_model(self, inputs=None):
        """Return `coef` of shape (n_outputs, n_features) and `intercept` of shape (n_outputs,)."""
        coef, intercept = INTERFACES[self.interface](self, *(inputs or self.build_inputs()))
        n_outputs = self.y.shape[1]
        return np.asarray(coef).reshape(n_outputs, -1), np.broadcast_to(
            np.asarray(intercept), n_outputs
        )

    def assert_optimal(self, coef, intercept):
        objective, _, roundoff_bound = self.evaluate_solution(coef, intercept)
        min_objective = self.compute_min_objective()
        assert objective <= min_objective * (1 + 1e-6) + roundoff_bound, (objective, min_objective)

    def compute_min_objective(self):
        """Return the objective of `spectre.fit`, after the oracle verifies that it is minimal."""
        fit = spectre.fit(self.X, self.y, self.alpha, weights=self.weights, **self.fit_options)
        objective, gap, roundoff_bound = self.evaluate_solution(
            fit.coef, fit.intercept, compute_gap=True
        )
        assert gap <= 1e-6 * objective + roundoff_bound, (gap, objective)
        return objective


def _run_fit(case, X, y, weights):
    fit = spectre.fit(X, y, case.alpha, weights=weights, **case.fit_options)
    return fit.coef, fit.intercept


def _run_fit_path(case, X, y, weights):
    alphas = case.alpha * np.array([9, 1, 2])
    fit = spectre.fit_path(X, y, alphas, weights=weights, **case.fit_options)[1]
    return fit.coef, fit.intercept


def _run_cross_validate(case, X, y, weights):
    result = spectre.cross_validate(
        X, y, [case.alpha], weights=weights, folds=2, **case.fit_options
    )
    return result.best.coef, result.best.intercept


def _build_batches(case):
    weights = np.ones(len(case.y)) if case.weights is None else case.weights
    batches = zip(*(np.array_split(array, 2) for array in (case.X, weights, case.y)), strict=True)
    return [(CONTAINERS[case.container](X), *other_arrays) for X, *other_arrays in batches]


def _run_fit_on_stream(case, *_):
    return _run_fit(case, _build_batches(case), None, None)


def _run_fit_on_moments(case, *_):
    moments = spectre.Moments()
    for X, weights, y in _build_batches(case):
        moments.update(X, y, weights)
    return _run_fit(case, moments, None, None)


def _run_estimator(case, X, y, weights):
    options = case.fit_options
    estimator = ElasticNet(case.alpha, fit_intercept=options.pop("intercept"), **options)
    estimator.fit(X.to_dense().numpy() if torch.is_tensor(X) else X, y, weights)
    return estimator.coef_, estimator.intercept_


def _run_elastic_linear(case, X, y, weights):
    options = case.fit_options
    n_features, n_outputs = case.X.shape[1], case.y.shape[1]
    has_bias = options.pop("intercept")
    layer = torch.nn.Linear(n_features, n_outputs, bias=has_bias, dtype=torch.float64)
    ElasticLinear(model=layer, alpha=case.alpha, device="cpu", **options).fit(X, y, weights=weights)
    return layer.weight.detach(), 0.0 if layer.bias is None else layer.bias.detach()


INTERFACES = {
    "fit": _run_fit,
    "fit_path": _run_fit_path,
    "cross_validate": _run_cross_validate,
    "stream": _run_fit_on_stream,
    "moments": _run_fit_on_moments,
    "estimator": _run_estimator,
    "elastic_linear": _run_elastic_linear,
}


@st.composite
def draw_case(draw):
    def draw_choice(*choices):
        return draw(st.sampled_from(choices))

    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_samples, n_outputs = draw(st.integers(2, 60)), draw_choice(1, 1, 2, 5)
    n_features = draw(st.integers(1, 40)) * draw_choice(1, 1, 1, 8)
    structure = draw_choice(*FEATURE_STRUCTURES)
    X = FEATURE_STRUCTURES[structure](rng.standard_t(3, (n_samples, n_features)), rng)
    X = X.astype(np.float32).astype(np.float64)
    coef = rng.standard_normal((n_features, n_outputs)) * (rng.random((n_features, 1)) < 0.3)
    y = X @ coef
    y += draw_choice(1, 1e-3) * rng.standard_normal((n_samples, n_outputs))
    options = {name: draw(st.booleans()) for name in ("intercept", "standardize", "joint")}
    if draw(st.booleans()):
        options["penalty_factor"] = rng.choice(
            [0, 0.3, 1, 4, np.inf], n_features, p=[0.05, 0.2, 0.5, 0.2, 0.05]
        )
        # Nearly collinear unpenalized features can prevent certification: see docs/solver.md.
        unpenalized_indices = np.flatnonzero(options["penalty_factor"] == 0)
        max_unpenalized = 1 if structure == "nearly collinear" else n_samples // 3 + 1
        options["penalty_factor"][unpenalized_indices[max_unpenalized:]] = 1
    if draw(st.booleans()):
        options["lower"] = rng.choice([0, -0.2, -np.inf], n_features)
        options["upper"] = rng.choice([0.5, np.inf], n_features)
    is_weighted = draw_choice(False, True)
    weights = rng.integers(4, size=n_samples) + (np.arange(n_samples) < 2) if is_weighted else None
    l1_ratio = draw_choice(0.5, 1, 0, 0.01, 0.999)
    alpha = max(compute_max_alpha(X, y, l1_ratio or 1), 1e-3) * 10 ** draw(st.floats(-4, 0.2))
    container, interface = draw_choice(*CONTAINERS), draw_choice(*INTERFACES)
    return Case(X, y, weights, alpha, l1_ratio, options, container, interface)


@property_settings
@given(draw_case(), st.sampled_from([1e-1, 1e-3, 1e-6]))
def test_gap_bounds_suboptimality(case, tol):
    X, y, weights = case.build_inputs()
    alphas = case.alpha * np.array([3.0, 1.0])
    fit = spectre.fit_path(X, y, alphas, weights=weights, tol=tol, **case.fit_options)[1]
    objective, _, roundoff_bound = case.evaluate_solution(fit.coef, fit.intercept)
    assert objective - case.compute_min_objective() <= fit.gap + roundoff_bound
    assert fit.gap <= tol * objective + roundoff_bound


@property_settings
@given(draw_case())
def test_fit_is_optimal_and_deterministic_and_does_not_modify_inputs(case):
    def to_arrays(inputs):
        X, *other_arrays = inputs
        X = X.to_dense().numpy() if torch.is_tensor(X) else X
        return [X.toarray() if scipy.sparse.issparse(X) else np.array(X), *other_arrays]

    inputs = case.build_inputs()
    first_solution, second_solution = case.fit_model(inputs), case.fit_model(inputs)
    case.assert_optimal(*first_solution)
    np.testing.assert_equal(first_solution, second_solution)
    np.testing.assert_equal(to_arrays(inputs), to_arrays(case.build_inputs()))


@property_settings
@given(draw_case(), st.integers(0, 99))
def test_fit_on_repeated_and_permuted_data_solves_weighted_problem(case, seed):
    rng, (n_samples, n_features) = np.random.default_rng(seed), case.X.shape
    rows = rng.permutation(np.arange(n_samples).repeat(1 if case.weights is None else case.weights))
    features = rng.permutation(n_features)
    options = {
        name: value[features] if np.ndim(value) else value for name, value in case.options.items()
    }
    permuted_case = replace(
        case, X=case.X[rows][:, features], y=case.y[rows], weights=None, options=options
    )
    coef, intercept = permuted_case.fit_model()
    case.assert_optimal(coef[:, features.argsort()], intercept)


@property_settings
@given(draw_case(), st.sampled_from([1e-8, 0.1, 1e8]), st.sampled_from([0.0, 1.0, 1024.0]))
def test_fit_is_equivariant_to_target_scale_and_feature_shift(case, scale, shift):
    shift *= case.options["intercept"]
    case = replace(case, X=case.X + shift - shift)
    l1_weight, l2_weight = case.alpha * case.l1_ratio * scale, case.alpha * (1 - case.l1_ratio)
    bounds = {name: scale * case.options[name] for name in {"lower", "upper"} & case.options.keys()}
    transformed_fields = {
        "X": case.X + shift,
        "y": case.y * scale,
        "options": case.options | bounds,
    }
    alpha = l1_weight + l2_weight
    transformed_case = replace(case, alpha=alpha, l1_ratio=l1_weight / alpha, **transformed_fields)
    coef, intercept = transformed_case.fit_model()
    coef = coef / scale
    if bounds:
        coef = coef.clip(case.options["lower"], case.options["upper"])
    case.assert_optimal(coef, intercept / scale + shift * coef.sum(axis=1))
