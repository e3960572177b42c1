"""Gradients of `fit` match finite differences, and warm starts reach the optimum."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from torch.autograd import forward_ad

import spectre
from tests.oracle import assert_optimal, make_regression
from tests.test_options import make_option_sets, make_problem

OPTIONS = {
    "default": {},
    "no intercept": {"intercept": False},
    "standardize": {"standardize": True},
    "standardize, no intercept": {"standardize": True, "intercept": False},
    "joint": {"joint": True},
    "relax": {"relax": 0.6},
    "bounds": {"lower": -0.2, "upper": 0.3},
    "all": {"standardize": True, "joint": True, "relax": 0.5, "lower": -0.4, "upper": 0.5},
}


def make_leaf(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def assert_gradcheck(variables, **fixed):
    def compute_outputs(*values):
        arguments = dict(zip(variables, values, strict=True))
        fit = spectre.fit(**fixed, **arguments)
        return fit.coef, fit.intercept, fit.predict((fixed | arguments)["X"][:2])

    leaves = [make_leaf(value) for value in variables.values()]
    assert torch.autograd.gradcheck(compute_outputs, leaves, fast_mode=True)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("shape", [(25, 7, None), (25, 7, 3), (8, 30, 2)])
@pytest.mark.parametrize("l1_ratio", [0.05, 0.9])
def test_fit_gradients_match_finite_differences_for_all_arguments(shape, name, l1_ratio):
    X, y = make_regression(*shape)
    rng = np.random.default_rng(1)
    penalty_factor, weights = rng.uniform(0.5, 2, shape[1]), rng.uniform(0.5, 2, shape[0])
    variables = {
        "X": X,
        "y": y,
        "weights": weights,
        "alpha": 0.3,
        "l1_ratio": l1_ratio,
        "penalty_factor": penalty_factor,
    }
    options = OPTIONS[name]
    float_options = {key: value for key, value in options.items() if isinstance(value, float)}
    flags = {key: value for key, value in options.items() if key not in float_options}
    assert_gradcheck(variables | float_options, **flags)


@pytest.mark.parametrize("shape", [(25, 7, 2), (8, 30, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0},
        {"l1_ratio": 0},
        {"l1_ratio": 1},
        {"l1_ratio": 1, "joint": True},
        {"alpha": 1e3},
        {"lower": 0},
    ],
)
def test_fit_gradients_match_finite_differences_at_extreme_options(shape, options):
    X, y = make_regression(*shape)
    assert_gradcheck({"X": X, "y": y}, **{"alpha": 0.2} | options)
    assert_gradcheck(
        {"X": X, "y": y},
        penalty_factor=np.r_[0, np.inf, np.ones(shape[1] - 2)],
        **{"alpha": 0.2} | options,
    )


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array, pd.DataFrame])
def test_fit_differentiates_alpha_for_non_tensor_features(convert):
    X, y = make_regression()
    assert_gradcheck({"alpha": 0.2}, X=convert(X), y=y, standardize=True)


def test_fit_values_and_dtypes_do_not_depend_on_requires_grad():
    X, y = make_regression()
    X_leaf = make_leaf(X, torch.float32)
    expected = spectre.fit(torch.tensor(X).float(), y, 0.3)
    fit = spectre.fit(X_leaf, y, 0.3)
    assert torch.equal(fit.coef, expected.coef)
    assert torch.equal(fit.intercept, expected.intercept)
    assert fit.predict(X_leaf).dtype == torch.float32
    expected.predict(X_leaf).sum().backward()
    assert torch.equal(X_leaf.grad[0], expected.coef)
    with torch.no_grad():
        assert not spectre.fit(X_leaf, y, 0.3).coef.requires_grad


def test_fit_returns_min_norm_gradient_for_singular_support():
    X, y = make_regression(40, 3)
    X, target = np.c_[X, X[:, 0]], make_leaf(y)
    start = spectre.fit(X, y, 0.05, l1_ratio=1)
    start._coef[[0, 3]] = start._coef[[0, 3]].sum() / 2
    fit = spectre.fit(X, target, 0.05, l1_ratio=1, start=start)
    assert {0, 3} <= set(fit.support.tolist())
    fit.coef[0].backward()
    assert_allclose(target.grad, np.linalg.pinv((X - X.mean(0))[:, fit.support])[0], atol=1e-10)


def test_fit_rejects_unsupported_gradient_requests():
    X, y = make_regression()
    for arguments in (
        ([(make_leaf(X), y)],),
        ([(X, y)], None, make_leaf(0.1)),
        (spectre.Moments().update(X, y), None, make_leaf(0.1)),
    ):
        with pytest.raises(ValueError, match="Gradients need all rows"):
            spectre.fit(*arguments)
    with pytest.raises(ValueError, match="to_dense"):
        spectre.fit(torch.tensor(X).to_sparse().requires_grad_(), y)
    X_leaf = make_leaf(X)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(spectre.fit(X_leaf, y, 0.1).coef.sum(), X_leaf, create_graph=True)


@pytest.mark.parametrize("name", make_option_sets(1, 5))
@pytest.mark.parametrize("shape", [(60, 9, 5), (24, 400, 2)])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_fit_reaches_optimum_from_any_warm_start(convert, shape, name):
    X, y = make_problem(shape[:2], shape[2])
    options = make_option_sets(*shape[:2])[name]
    nearby_fit = spectre.fit(X * 1.01, y, 0.2, l1_ratio=0.02, **options)
    for start in (
        nearby_fit,
        spectre.fit(X, y, 0.5),
        spectre.fit(X, y, 0),
        spectre.fit(X, 1e9 * y),
    ):
        for l1_ratio in (0.02, 1):
            fit = spectre.fit(convert(X), y, 0.2, l1_ratio=l1_ratio, start=start, **options)
            assert_optimal(fit, X, y, tol=1e-10, **options)


def test_fit_rejects_invalid_warm_start():
    X, y = make_regression()
    with pytest.raises(ValueError, match="start has 3 columns"):
        spectre.fit(X, y, start=spectre.fit(X[:, :3], y))
    with pytest.raises(TypeError, match="start must be a Fit"):
        spectre.fit(X, y, start=np.zeros(8))


def apply_dual(function, primal):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(primal, torch.ones_like(primal)))


TRANSFORMS = {
    "dual": apply_dual,
    "jvp": lambda function, primal: torch.func.jvp(function, (primal,), (primal,)),
    "jacfwd": lambda function, primal: torch.func.jacfwd(function)(primal),
    "grad": lambda function, primal: torch.func.grad(function)(primal),
    "jacrev": lambda function, primal: torch.func.jacrev(function)(primal),
    "vmap": lambda function, primal: torch.func.vmap(function)(primal[None]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_unsupported_differentiation_modes_raise(transform):
    X, y = make_regression()
    fit, path = spectre.fit(X, y, 0.1), spectre.fit_path(X, y, 3)
    features, target = torch.tensor(X), torch.tensor(y)
    for function, primal in [
        (lambda value: spectre.fit(value, y, 0.1), X),
        (lambda value: spectre.fit(features, value, 0.1), y),
        (lambda value: spectre.fit(X, y, value), 0.1),
        (lambda value: spectre.fit(X, y, l1_ratio=value), 0.1),
        (lambda value: spectre.fit(X, y, relax=value), 0.1),
        (lambda value: spectre.fit(X, y, weights=value), np.ones(len(y))),
        (lambda value: spectre.fit(X, y, penalty_factor=[value] * X.shape[1]), 1.0),
        (lambda value: spectre.fit_path([(value, target)]), X),
        (lambda value: spectre.fit_path(X, y, value), [0.2, 0.1]),
        (lambda value: spectre.fit_path(X, y, l1_ratio=value), 0.1),
        (lambda value: spectre.cross_validate(value, y), X),
        (lambda value: spectre.stability_selection(value, y), X),
        (lambda value: spectre.Moments().update(value, y), X),
        (lambda value: spectre.cross_validate(X, y, l1_ratio=value), 0.1),
        (fit.predict, X),
        (path.predict, X),
    ]:
        with pytest.raises(NotImplementedError, match=r"(forward-mode|torch\.func).*reverse mode"):
            TRANSFORMS[transform](function, torch.tensor(primal, dtype=torch.float64))


@pytest.mark.parametrize("vectorize", [False, True])
def test_reverse_mode_jacobian_matches_least_squares(vectorize):
    X, y = make_regression()
    jacobian = torch.autograd.functional.jacobian(
        lambda target: spectre.fit(X, target, 0).coef, torch.tensor(y), vectorize=vectorize
    )
    assert_allclose(jacobian, np.linalg.pinv(X - X.mean(axis=0)), atol=1e-10)
