"""Every family with every option and kind of data, against the KKT conditions."""

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose

import spectre
from spectre.solver.likelihood import dispatch
from tests.data.test_streams import force_storage_mode
from tests.device.fixtures import device, to_device  # noqa: F401
from tests.families.oracle import (
    FAMILIES,
    SEPARABLE_FAMILIES,
    assert_gap_bounds_error,
    assert_optimal,
    evaluate_fit,
    make_family_problem,
)
from tests.test_options import make_option_sets


def make_case(family, option_set, shape=(90, 9)):
    """Return `X`, `y` and options, with several outputs where `joint` needs them."""
    options = make_option_sets(*shape)[option_set] | {"family": family}
    has_outputs = options.get("joint") and family in SEPARABLE_FAMILIES
    X, y = make_family_problem(family, *shape, 2 if has_outputs else None)
    X[:, 6] = 4.0
    if option_set.startswith("all"):
        output_count = 3 if family == "multinomial" else 1
        options["offset"] = np.random.default_rng(0).normal(size=(len(y), output_count)) / 2
    return X.astype(np.float32).astype(float), y, options


def split_batches(X, y, weights=None, offset=None, count=4):
    arrays = {"data": X, "target": y, "weights": weights, "offset": offset}
    return [
        {name: values[rows] for name, values in arrays.items() if values is not None}
        for rows in np.array_split(np.arange(len(y)), count)
    ]


@pytest.fixture(params=["hessian", "rows"])
def step_method(request, monkeypatch):
    """Force one of the two ways of taking a step."""
    is_explicit = request.param == "hessian"
    monkeypatch.setattr(dispatch, "_INITIAL_SWEEPS", np.inf if is_explicit else 0.0)
    monkeypatch.setattr(dispatch, "fits_in_memory", lambda _: is_explicit)


@pytest.mark.parametrize("option_set", make_option_sets(1, 5))
@pytest.mark.parametrize("family", FAMILIES)
def test_fits_are_optimal_for_each_option(family, option_set, step_method):
    for shape, convert, l1_ratio in (
        ((90, 9), np.asarray, 1),
        ((90, 9), scipy.sparse.csr_array, 0),
        ((40, 70), np.asfortranarray, 0.5),
    ):
        X, y, options = make_case(family, option_set, shape)
        path = spectre.fit_path(convert(X), y, [1, 0.2, 0.1, 0.05], l1_ratio=l1_ratio, **options)
        fit = spectre.fit(convert(X), y, 0.1, l1_ratio=l1_ratio, **options)
        assert_optimal(fit, X, y, **options)
        assert_optimal(path[3], X, y, 1e-2, **options)
        assert -1e-11 <= path[2].objective - fit.objective <= path[2].gap + 1e-14


@pytest.mark.parametrize("family", FAMILIES)
def test_fit_is_optimal_for_each_storage(family, tmp_path):
    X, y, options = make_case(family, "all but joint")
    X = X.round()
    np.save(tmp_path / "X.npy", X.astype(np.int8))
    for data in (
        np.load(tmp_path / "X.npy", "r"),
        X.astype(np.float32),
        torch.tensor(X).to_sparse(),
        scipy.sparse.coo_array(X),
    ):
        assert_optimal(spectre.fit(data, y, 0.02, **options), X, y, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_fit_and_cross_validation_on_device_match_host(family, to_device):  # noqa: F811
    X, y, options = make_case(family, "all")
    fit = spectre.fit(to_device(X), to_device(y), 0.02, **options)
    assert (
        fit.coef.device
        == fit.predict(to_device(X), offset=options["offset"]).device
        == to_device(y).device
    )
    assert_optimal(fit, X, y, **options)
    scoring = "c_index" if family == "cox" else "mae"
    actual, expected = (
        spectre.cross_validate(data, y, [0.1, 0.02], folds=3, scoring=scoring, tol=1e-12, **options)
        for data in (to_device(X), X)
    )
    assert_allclose(actual.mean_error.cpu(), expected.mean_error, rtol=1e-5)


@pytest.mark.parametrize("mode", ["rows", "out_of_core"])
@pytest.mark.parametrize("option_set", ["standardize, no intercept", "all but joint", "all"])
@pytest.mark.parametrize("family", ["gaussian", *FAMILIES[:-1]])
def test_fit_on_batches_is_optimal(family, option_set, mode, monkeypatch):
    force_storage_mode(monkeypatch, mode)
    X, y, options = make_case(family, option_set)
    batches = split_batches(X, y, options.get("weights"), options.get("offset"))
    fit = spectre.fit(batches, alpha=0.05, **options | {"weights": None, "offset": None})
    assert_optimal(fit, X, y, **options)


@pytest.mark.parametrize("scoring", ["deviance", "auc"])
def test_cross_validation_on_text_label_batches_is_independent_of_storage(scoring, monkeypatch):
    X, y = make_family_problem("multinomial")
    order = np.argsort(-y)  # Each batch has only some of the classes.
    X, labels = np.vstack([X[order], X[:1] + 1]), np.array(["a", "b", "c", "rare"])[[*y[order], 3]]
    options = {
        "alphas": [0.2, 0.05],
        "family": "multinomial",
        "folds": 3,
        "scoring": scoring,
        "tol": 1e-12,
    }
    expected = spectre.cross_validate(iter(split_batches(X, labels)), **options)
    force_storage_mode(monkeypatch, "out_of_core")
    actual = spectre.cross_validate(split_batches(X, labels, count=7), **options)
    assert actual.best.classes.tolist() == ["a", "b", "c", "rare"]
    assert_allclose(actual.mean_error, expected.mean_error, rtol=1e-4)
    with pytest.raises(ValueError, match="read only once"):
        spectre.fit(iter(split_batches(X, labels)), family="multinomial")


@pytest.mark.parametrize("family", FAMILIES)
def test_fit_in_several_parts_is_optimal(family):
    X, y = make_family_problem(family, 5000, 150)
    fit, optimal_fit = (spectre.fit(X, y, 0.005, family=family, tol=tol) for tol in (1e-6, 0))
    assert_optimal(optimal_fit, X, y, family=family)
    assert_gap_bounds_error(fit, optimal_fit, X, y, family=family)


@pytest.mark.parametrize("family", SEPARABLE_FAMILIES)
def test_outputs_match_separate_fits(family):
    X, y = make_family_problem(family, output_count=3)
    fit = spectre.fit(X, y, 0.03, family=family)
    fits = [spectre.fit(X, column, 0.03, family=family) for column in y.T]
    assert_allclose(fit.predict(X).T, [single.predict(X) for single in fits])
    assert fit.objective == pytest.approx(sum(single.objective for single in fits))


@pytest.mark.parametrize("family", FAMILIES)
def test_grid_starts_where_first_feature_enters(family):
    X, y, options = make_case(family, "all but joint")
    for case_options in options, {"family": family}:
        is_penalized = np.broadcast_to(case_options.get("penalty_factor", 1), 9) > 0
        alpha = spectre.fit_path(X, y, 3, **case_options).alphas[0]
        assert not spectre.fit(X, y, alpha, **case_options).coef[..., is_penalized].any()
        assert spectre.fit(X, y, 0.999 * alpha, **case_options).coef[..., is_penalized].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_relax_and_alpha_zero_give_maximum_likelihood(family):
    X, y = make_family_problem(family, 200)
    options = {"family": family, "joint": True}
    assert_optimal(spectre.fit(X, y, 0, **options), X, y, 1e-12, family=family)
    penalized, half, refit = (
        spectre.fit(X, y, 0.15, relax=relax, **options) for relax in (0, 0.5, 1)
    )
    assert 0 < len(penalized.support) < 7
    expected = spectre.fit(X[:, penalized.support], y, 0, family=family)
    assert_allclose(
        refit.decision_function(X), expected.decision_function(X[:, penalized.support]), atol=1e-8
    )
    assert_allclose(
        2 * half.decision_function(X),
        (penalized.decision_function(X) + refit.decision_function(X)),
        atol=1e-10,
    )


def test_relax_keeps_fit_whose_support_separates_classes():
    X = np.random.default_rng(0).normal(size=(30, 3))
    with pytest.warns(UserWarning, match="not relaxed"):
        fit = spectre.fit(X, X[:, 0] > 0, 0.1, family="binomial", relax=1)
    assert_allclose(fit.coef, spectre.fit(X, X[:, 0] > 0, 0.1, family="binomial").coef)


@pytest.mark.parametrize("family", FAMILIES)
def test_max_features_and_warm_start(family):
    X, y = make_family_problem(family, 60, 30)
    path = spectre.fit_path(X, y, family=family, max_features=5)
    assert len(path) < 100
    assert 0 < len(path[-1].support) <= 5
    for start in path[-1], spectre.fit(1e-3 * X, y, 1e-6, family=family):
        assert_optimal(spectre.fit(X, y, 0.02, family=family, start=start), X, y, family=family)


def test_gaussian_offset_equals_subtracting_it():
    (X, y), offset = make_family_problem("gamma"), np.linspace(-3, 3, 80)
    actual, expected = (
        spectre.cross_validate(X, y, offset=offset),
        spectre.cross_validate(X, y - offset),
    )
    assert_allclose(actual.mean_error, expected.mean_error)
    assert_allclose(actual.predictions, expected.predictions + offset)
    assert_allclose(actual.best.predict(X, offset=offset), expected.best.predict(X) + offset)
    assert actual.best.score(X, y, offset=offset) == pytest.approx(
        expected.best.score(X, y - offset)
    )


def test_loose_tolerance_gap_bounds_true_error():
    X, y = make_family_problem("binomial", 60, 200)
    path = spectre.fit_path(X, y, 30, family="binomial", l1_ratio=1, tol=1e-2)
    best = spectre.fit_path(X, y, 30, family="binomial", l1_ratio=1, tol=0)
    errors = [evaluate_fit(fit, X, y, "binomial")[0] for fit in path] - best.objective
    assert errors.max() > 1e-6
    assert (errors <= path.gap).all()
