"""The compiled losses against the oracle, the array forms, and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import xlog1py

from spectre.families.factory import create_family
from spectre.families.separable import bound_divergence
from spectre.inputs.rows import ValidatedRows
from spectre.matrix.block import DenseBlock
from tests.families.oracle import FAMILIES, compute_loss, make_family_problem


def make_loss(name, eta_scale):
    """Return the family, its rows, their loss, and a linear predictor (n, k)."""
    (X, y), family, rng = (
        make_family_problem(name, 60),
        create_family(name),
        np.random.default_rng(1),
    )
    if name == "cox":
        y = np.column_stack([y[:, 0] - rng.choice([0.5, 4, 100], 60), y])
    rows = ValidatedRows.from_arrays(X, y, rng.uniform(0.1, 2, 60), None, family).encode_classes()
    eta = eta_scale * rng.uniform(-1, 1, rows.y.shape)
    return family, rows, y, family.create_loss(rows.response, rows.weights), eta


def evaluate_loss(loss, eta):
    return loss.compute_derivatives(np.array([eta.T], order="C"))


@pytest.mark.parametrize("eta_scale", [1, 50, 250])
@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradient_match_oracle_and_array_forms(name, eta_scale):
    family, rows, y, loss, eta = make_loss(name, eta_scale * (10 if name == "cox" else 1))
    expected_loss, gradient = compute_loss(
        name, y, eta.astype(np.longdouble), rows.weights.astype(np.longdouble)
    )
    derivatives = evaluate_loss(loss, eta)
    assert derivatives.loss[0] == pytest.approx(float(expected_loss), rel=1e-13)
    assert_allclose(-derivatives.residual[0].T, gradient.astype(float), rtol=1e-12, atol=1e-13)
    if name != "cox":
        deviance = family.compute_deviance(rows.y, eta)
        assert (deviance >= 0).all()
        assert (rows.weights @ deviance).sum() == pytest.approx(2 * float(expected_loss), rel=1e-13)
        row_gradients = rows.weights[:, None] * family.compute_gradient(rows.y, eta)
        assert_allclose(row_gradients, gradient.astype(float), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("name", FAMILIES)
def test_hessian_matches_finite_differences(name):
    _, rows, _, loss, eta = make_loss(name, 2)
    coef = np.random.default_rng(2).normal(size=(eta.shape[1], rows.X.shape[1]))
    step, curvature = rows.X @ coef.T, evaluate_loss(loss, eta).curvature
    expected = (
        evaluate_loss(loss, eta - 1e-6 * step).residual
        - evaluate_loss(loss, eta + 1e-6 * step).residual
    ) / 2e-6
    assert_allclose(
        loss.multiply_hessian(curvature, np.array([step.T], order="C")), expected, atol=1e-7
    )
    gram = loss.compute_gram(curvature, DenseBlock(rows.X), *np.nonzero(np.ones(coef.shape)))
    assert_allclose(gram @ coef.ravel(), (expected[0] @ rows.X).ravel(), atol=1e-6)


@pytest.mark.parametrize("step_scale", [1e-3, 0.3, 30])
@pytest.mark.parametrize("name", FAMILIES)
def test_dual_point_gives_lower_bound_on_loss_everywhere(name, step_scale):
    _, _, _, loss, eta = make_loss(name, 2)
    rng, start = np.random.default_rng(3), evaluate_loss(loss, eta)
    step = step_scale * rng.normal(size=eta.shape)
    stale_curvature = evaluate_loss(loss, eta + 0.3 * rng.normal(size=eta.shape)).curvature
    dual_point, gap = loss.build_dual_point(start, stale_curvature, np.array([step.T], order="C"))
    point, slacks = eta.copy(), []
    for _ in range(2000):  # Gradient descent finds where the bound is tightest.
        derivatives = evaluate_loss(loss, point)
        slacks.append(
            derivatives.loss[0] - start.loss[0] + np.vdot(dual_point[0].T, point - eta) + gap[0]
        )
        point += (
            0.3
            * (derivatives.residual - dual_point)[0].T
            / start.curvature.max()
            / (30 if name == "cox" else 1)
        )
    assert min(slacks) >= -1e-12
    if step_scale < 1e-2:
        assert min(slacks) < 0.1 * gap[0]


def test_bound_divergence_is_valid_and_of_fourth_order():
    ratios = np.append(np.linspace(-1, 3, 400), [10, 1e6])
    excess = np.vectorize(bound_divergence)(ratios) - (xlog1py(1 + ratios, ratios) - ratios)
    assert (excess >= -1e-15).all()
    assert (excess <= ratios**4 / 3).all()


@pytest.mark.parametrize("name", ["binomial", "poisson", "gamma", "tweedie"])
def test_clipped_dual_point_keeps_its_product_with_the_intercept(name):
    _, _, _, loss, eta = make_loss(name, 2)
    start, step = evaluate_loss(loss, eta), np.zeros((1, 1, 60))
    step[..., :2] = 2.0
    unclipped = start.residual - start.curvature * step
    dual_point, _ = loss.build_dual_point(start, start.curvature, step)
    assert not np.allclose(dual_point, unclipped)
    assert dual_point.sum() == pytest.approx(unclipped.sum(), rel=1e-13)
