"""Inputs on which other libraries give wrong results, and invalid input."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose

import spectre
from tests.families.oracle import FAMILIES, assert_optimal, make_family_problem

X, labels = make_family_problem("binomial")
_, counts = make_family_problem("poisson")
_, survival = make_family_problem("cox")
is_first_positive = np.arange(80) == labels.argmax()


@pytest.mark.parametrize(
    ("family", "feature", "y"),
    [
        ("binomial", labels - 0.5, labels),
        ("binomial", is_first_positive, labels),
        ("multinomial", np.arange(80) % 3 == 0, np.arange(80) % 3),
        ("poisson", counts == 0, counts),
        ("tweedie", counts == 0, counts),
        ("cox", survival[:, 1] == 0, survival),
    ],
)
def test_separation_by_unpenalized_feature_raises(family, feature, y):
    data = np.column_stack([feature, X])
    for options in {"alpha": 0}, {"penalty_factor": np.arange(8) > 0}:
        with pytest.raises(ValueError, match="Separation leaves no finite optimum"):
            spectre.fit(data, y, family=family, **options)
    assert_optimal(spectre.fit(data, y, 1e-4, family=family), data, y, family=family)


def test_alpha_zero_on_wide_data_raises_separation_error():
    with pytest.raises(ValueError, match="At alpha=0, the features separate the classes"):
        spectre.fit(*make_family_problem("binomial", 30, 20_000), 0, family="binomial")


def test_bound_prevents_separation():
    data = np.column_stack([labels, X])
    assert_optimal(
        spectre.fit(data, labels, 0, family="binomial", upper=3),
        data,
        labels,
        family="binomial",
        upper=3,
    )


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("family", ["binomial", "multinomial", "cox"])
def test_separable_data_at_tiny_alpha_is_certified(family, l1_ratio):
    y = {
        "binomial": X[:, 0] > 0,
        "multinomial": np.digitize(X[:, 0], [-1, 1]),
        "cox": np.column_stack([X[:, 0].argsort().argsort(), np.ones(80)]),
    }[family]
    fit = spectre.fit(X, y, 1e-9, l1_ratio=l1_ratio, family=family)
    assert np.ptp(fit.decision_function(X)) > 100
    assert_optimal(fit, X, y, 1e-9, family=family)
    assert 0.99 < fit.score(X, y) <= 1


def test_poisson_feature_in_millions_is_fitted():
    data = X * np.r_[1e6, np.ones(6)] + np.r_[5e6, np.zeros(6)]
    fit = spectre.fit(data, counts, 0.05, family="poisson")
    assert fit.coef[0]
    assert_optimal(fit, data, counts, family="poisson")


@pytest.mark.parametrize("family", ["poisson", "gamma", "tweedie"])
@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_scale_of_target_moves_only_intercept_and_alpha(family, scale):
    _, y = make_family_problem(family)
    alpha = 0.02 * scale ** {"poisson": 1, "gamma": 0, "tweedie": 0.5}[family]
    actual, expected = (
        spectre.fit(X, scale * y, alpha, family=family),
        spectre.fit(X, y, 0.02, family=family),
    )
    assert_allclose(actual.predict(X), scale * expected.predict(X), rtol=1e-5)


def replace_entry(values, index, value):
    values = np.array(values, float)
    values[index] = value
    return values


@pytest.mark.parametrize(
    ("family", "y", "options", "message"),
    [
        ("poisson", replace_entry(counts, 3, -1), {}, r"at least 0 .* y\[3\] is -1"),
        ("tweedie", replace_entry(counts, 3, -1), {}, r"at least 0 .* y\[3\] is -1"),
        ("gamma", replace_entry(counts + 1, 5, 0), {}, r"positive .* y\[5\] is 0"),
        ("poisson", replace_entry(counts, 4, np.nan), {}, r"NaN at y\[4\]"),
        ("poisson", 0 * counts, {}, "zero in every row"),
        ("poisson", counts, {"weights": counts == 0}, "zero in every row"),
        (
            "poisson",
            counts,
            {"offset": replace_entry(counts, 2, -np.inf)},
            r"infinite .* offset\[2\]",
        ),
        ("poisson", counts, {"offset": 1e3 * counts}, "logarithm of an exposure"),
        ("poisson", counts, {"offset": counts[:5]}, "offset has 5"),
        ("binomial", ["a"] * 80, {}, r"only one class \('a'\)"),
        ("binomial", labels, {"weights": labels}, "only one class"),
        ("binomial", np.arange(80) % 3, {}, "family='multinomial'"),
        ("binomial", np.linspace(0, 2, 80), {}, r"between 0 and 1 .* y\[40\]"),
        ("binomial", ["a", "b", None] + ["a"] * 77, {}, r"missing value at y\[2\]"),
        (
            "binomial",
            pd.Series(["a", pd.NA] + ["b"] * 78, dtype="string"),
            {},
            r"missing value at y\[1\]",
        ),
        ("binomial", ["a", 1] * 40, {}, "labels of one type"),
        ("multinomial", np.eye(2)[labels.astype(int)], {}, "one label for each row"),
        ("multinomial", np.arange(80) % 3, {"offset": counts}, "one column for each class"),
        ("cox", survival * [1, 0], {}, "no events"),
        ("cox", replace_entry(survival, (6, 1), 2), {}, r"must be 0 or 1, but y\[6\]"),
        ("cox", replace_entry(survival, (6, 0), -2), {}, r"not be negative, but y\[6\]"),
        ("cox", survival[:, [0, 0, 1]], {}, r"less than the stop time, but y\[0\]"),
        ("cox", counts, {}, r"columns \(time, event\)"),
        ("cox", survival, {"ties": "exact"}, "Unknown ties"),
        ("tweedie", counts, {"tweedie_power": 3}, "between 1 and 2"),
        ("poisson", counts, {"tweedie_power": 1.2}, "needs family='tweedie'"),
        ("poisson", counts, {"strata": labels}, "needs family='cox'"),
        ("logistic", labels, {}, "The choices are: gaussian, binomial"),
    ],
)
def test_invalid_input_error_names_cause(family, y, options, message):
    for function in spectre.fit, spectre.cross_validate, spectre.stability_selection:
        with pytest.raises(ValueError, match=message):
            function(X, y, family=family, **options)


def test_unsupported_combinations_name_cause():
    with pytest.raises(ValueError, match="Moments determine only the Gaussian"):
        spectre.fit(spectre.Moments().update(X, counts), family="poisson")
    with pytest.raises(ValueError, match="in memory on one process"):
        spectre.fit([(X, survival)], family="cox")
    with pytest.raises(ValueError, match="not supported for family='cox'"):
        spectre.fit(torch.tensor(X, requires_grad=True), survival, family="cox")
    with pytest.raises(ValueError, match="offset goes in each batch"):
        spectre.fit([(X, counts)], family="poisson", offset=labels)


@pytest.mark.parametrize(
    ("classes", "convert"),
    [
        (["bad", "good"], list),
        ([False, True], np.array),
        ([-1, 1], torch.tensor),
        ([1.5, 2.5], np.array),
        (["bad", "good"], lambda values: pd.Categorical(values, ["good", "unused", "bad"])),
        (["bad", "good"], lambda values: pl.Series(values, dtype=pl.Categorical)),
        (["bad", "good"], lambda values: pd.Series(values, dtype="string")),
    ],
)
@pytest.mark.parametrize("family", ["binomial", "multinomial"])
def test_predict_returns_users_labels(family, classes, convert, tmp_path):
    y = convert([classes[int(label)] for label in labels])
    spectre.fit(X, y, 0.02, family=family).save(tmp_path / "model")
    fit, expected = spectre.load(tmp_path / "model"), spectre.fit(X, labels, 0.02, family=family)
    assert repr(fit.classes.tolist()) == repr(classes)
    assert fit.predict(X).tolist() == [
        classes[index] for index in expected.predict_proba(X).argmax(1)
    ]
    assert fit.score(X, y) == pytest.approx(expected.score(X, labels))


def test_proportions_with_trials_equal_repeated_rows():
    trials = 1 + np.arange(80) % 4
    successes = np.minimum(counts, trials)
    y = np.concatenate(
        [np.arange(total) < count for count, total in zip(successes, trials, strict=True)]
    )
    fit = spectre.fit(X, successes / trials, 0.02, family="binomial", weights=trials)
    assert_allclose(
        fit.coef, spectre.fit(X.repeat(trials, 0), y, 0.02, family="binomial").coef, atol=1e-7
    )


def test_multinomial_lasso_with_two_classes_matches_binomial_probabilities():
    actual, expected = (
        spectre.fit(X, labels, 0.02, l1_ratio=1, family=name)
        for name in ("multinomial", "binomial")
    )
    assert actual.objective == pytest.approx(expected.objective, rel=1e-10)
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)
    assert abs(actual.intercept.sum()) < 1e-14


@pytest.mark.parametrize("family", FAMILIES)
def test_zero_weight_equals_deletion_and_two_equals_duplication(family):
    (_, y), weights = make_family_problem(family), np.arange(1, 81) % 3
    options = {
        "family": family,
        "standardize": True,
        "ties": "breslow" if family == "cox" else "efron",
    }
    actual = spectre.fit_path(X, y, 5, weights=weights, tol=0, **options)
    expected = spectre.fit_path(X.repeat(weights, 0), y.repeat(weights, 0), 5, tol=0, **options)
    assert_allclose(actual.alphas, expected.alphas)
    assert_allclose(actual.coef, expected.coef, atol=1e-6)


def test_efron_weights_of_zero_delete_but_two_does_not_duplicate():
    weights = np.arange(1, 81) % 3
    fit, is_kept = spectre.fit(X, survival, 0.02, family="cox", weights=weights), weights > 0
    assert_allclose(
        fit.coef,
        spectre.fit(
            X[is_kept], survival[is_kept], 0.02, family="cox", weights=weights[is_kept]
        ).coef,
        atol=1e-9,
    )
    repeated = spectre.fit(X.repeat(weights, 0), survival.repeat(weights, 0), 0.02, family="cox")
    assert np.abs(fit.coef - repeated.coef).max() > 1e-4


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_cox_curves_do_not_depend_on_row_order_feature_shift_or_format(ties):
    assert (survival[:, 0] == 0).any()
    order, times = np.random.default_rng(0).permutation(80), [-1, 0, 3.5, 1e9]
    expected = spectre.fit(X, survival, 0.02, family="cox", ties=ties).predict_survival(X, times)
    structured = np.rec.fromarrays([survival[:, 1] == 1, survival[:, 0]], names="event,time")
    for y in structured, np.column_stack([np.full(80, -1), survival]), pd.DataFrame(survival):
        fit = spectre.fit(
            X[order] + 1e5,
            y.iloc[order] if hasattr(y, "iloc") else y[order],
            0.02,
            family="cox",
            ties=ties,
        )
        assert_allclose(fit.predict_survival(X + 1e5, times), expected, atol=1e-7)
    assert (expected[:, 0] == 1).all()
    assert (np.diff(expected) < 0).all()


def test_cox_strata_have_separate_risk_sets_and_baselines():
    strata = np.array(["a", "b"])[np.arange(80) % 2]
    fit = spectre.fit(X, survival, 0.02, family="cox", strata=strata)
    assert_optimal(fit, X, survival, family="cox", strata=strata)
    stretched = survival * np.column_stack([np.where(strata == "b", 10, 1), np.ones(80)])
    other = spectre.fit(X, stretched, 0.02, family="cox", strata=strata)
    assert_allclose(
        other.predict_survival(X[:1], [50], strata=["b"]),
        fit.predict_survival(X[:1], [5], strata=["b"]),
    )
    with pytest.raises(ValueError, match=r"strata\[0\] is 'c'"):
        fit.predict_survival(X[:1], [5], strata=["c"])
    with pytest.raises(ValueError, match="pass strata"):
        fit.predict_survival(X[:1], [5])
