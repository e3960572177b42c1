"""Predictions, scores, saving, plots and gradients of every family."""

import json
import zipfile

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import spectre
from tests.families.oracle import FAMILIES, make_family_problem


def make_offset(family):
    return np.random.default_rng(0).normal(size=(80, 3) if family == "multinomial" else 80) / 2


@pytest.mark.parametrize("family", FAMILIES)
def test_path_predictions_equal_those_of_its_fits_after_saving(family, tmp_path):
    (X, y), offset = make_family_problem(family), make_offset(family)
    path = spectre.fit_path(X, y, [0.02, 0.2, 0.05], family=family, offset=offset)
    methods = ["decision_function", "predict"] + ["predict_proba"] * (path.classes is not None)
    for index, fit in enumerate(path):
        fit.save(tmp_path / "model")
        loaded = spectre.load(tmp_path / "model")
        assert (loaded.family, repr(loaded)) == (family, repr(fit))
        assert_allclose(
            loaded.decision_function(X, offset=offset), X @ fit.coef.T + fit.intercept + offset
        )
        assert loaded.score(X, y, offset=offset) == fit.score(X, y, offset=offset)
        for name in methods:
            assert_allclose(
                getattr(loaded, name)(X, offset=offset),
                getattr(path, name)(X, offset=offset)[index],
            )
        if family == "cox":
            single = spectre.fit(X, y, fit.alpha, family=family, offset=offset)
            assert_allclose(
                loaded.predict_survival(X, [2, 9], offset=offset),
                single.predict_survival(X, [2, 9], offset=offset),
                atol=2e-3,
            )
    header = json.loads(zipfile.ZipFile(tmp_path / "model").read("header.json"))
    assert header["requires"] == ["family", "has_offset"]
    with pytest.raises(ValueError, match="fitted with an offset"):
        loaded.predict(X)


@pytest.mark.parametrize("family", FAMILIES[:-1])
def test_score_matches_scikit_learn(family):
    (X, y), weights = make_family_problem(family), 1 + np.arange(80) % 3
    fit = spectre.fit(X, y, 0.02, family=family)
    if fit.classes is None:
        power = {"poisson": 1, "gamma": 2, "tweedie": 1.5}[family]
        expected = metrics.d2_tweedie_score(y, fit.predict(X), sample_weight=weights, power=power)
    else:
        expected = metrics.d2_log_loss_score(y, fit.predict_proba(X), sample_weight=weights)
    assert fit.score(X, y, weights) == pytest.approx(expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_score_compares_with_null_model_that_has_offset(family):
    (X, y), offset = make_family_problem(family), make_offset(family)
    null, fit = (spectre.fit(X, y, alpha, family=family, offset=offset) for alpha in (1e9, 0))
    assert null.score(X, y, offset=offset) == pytest.approx(0, abs=1e-12)
    assert fit.score(X, y, offset=offset) == pytest.approx(1 - fit.objective / null.objective)
    assert np.isfinite(fit.score(X[:2], y[:2], offset=offset[:2]))


def test_methods_of_other_families_and_unknown_labels_raise():
    X, y = make_family_problem("binomial")
    with pytest.raises(ValueError, match="predict_proba needs"):
        spectre.fit(X, y).predict_proba(X)
    fit = spectre.fit(X, np.array(["a", "b"])[y.astype(int)], family="binomial")
    with pytest.raises(ValueError, match="needs family='cox'"):
        fit.predict_survival(X, [1])
    with pytest.raises(ValueError, match=r"y\[1\] is 'c', which is not among"):
        fit.score(X[:2], ["a", "c"])


def test_tensor_input_gives_tensor_labels_and_probabilities():
    X, y = make_family_problem("multinomial")
    fit, tensor = spectre.fit(X, y, 0.02, family="multinomial"), torch.tensor(X).float()
    assert fit.predict_proba(tensor).dtype == torch.float32
    assert_array_equal(fit.predict(tensor), fit.predict_proba(tensor).argmax(1))


@pytest.mark.parametrize("family", ["multinomial", "cox"])
def test_plots_draw_selected_features_and_name_error(family):
    cv = spectre.cross_validate(*make_family_problem(family), 8, family=family)
    assert cv.plot(Figure().subplots()).get_ylabel() == "cross-validated deviance"
    assert len(cv.best.plot(Figure().subplots()).patches) == len(cv.best.support)
    assert len(cv.path.plot(Figure().subplots(), standardize=True).lines) == 7


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"standardize": True, "joint": True},
        {"intercept": False, "upper": 0.1},
        {"relax": 0.4},
        {"penalty_factor": [0, 1, 2]},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["gaussian", *FAMILIES[:-1]])
def test_gradients_match_finite_differences(family, options):
    X, y = make_family_problem(family, 40, 3)
    rng, has_real_target = np.random.default_rng(0), family != "multinomial"
    y = 0.1 + 0.8 * y if has_real_target else y
    offset = rng.normal(size=(40,) if has_real_target else (40, 3)) / 3
    values = [X, rng.uniform(0.5, 2, 40), offset, 0.02, 0.6] + [y] * has_real_target

    def solve(X, weights, offset, alpha, l1_ratio, y=y):
        fit = spectre.fit(
            X,
            y,
            alpha,
            l1_ratio=l1_ratio,
            family=family,
            weights=weights,
            offset=offset,
            **options | {"tol": 0},
        )
        return fit.coef, fit.intercept, fit.decision_function(X, offset=offset)

    tensors = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]
    assert torch.autograd.gradcheck(solve, tensors, eps=1e-5, atol=1e-6, fast_mode=True)
