import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNetCV
from sklearn.model_selection import KFold, RepeatedKFold, ShuffleSplit, TimeSeriesSplit
from threadpoolctl import threadpool_limits

import spectre
from tests.oracle import assert_path_optimal, make_regression, make_sparse_regression

ALPHAS = [0.03, 3, 0.3, 1, 0.1, 0.003]
DATA_GENERATORS = {
    "tall": lambda output_count: make_regression(90, 12, output_count),
    "wide": lambda output_count: make_regression(45, 200, output_count),
    "column-major": lambda output_count: (
        np.asfortranarray(make_regression(45, 200)[0], np.float32),
        make_regression(45, 200, output_count)[1],
    ),
    "sparse": lambda output_count: make_sparse_regression(90, 300, output_count=output_count),
    "sparse tall": lambda output_count: make_sparse_regression(
        300, 20, 0.2, output_count=output_count
    ),
}


def fit_folds_separately(X, y, splits, alphas, weights, **options):
    """Return the errors (folds, m, k), fold weights and predictions of separate fits."""
    targets = y.reshape(len(y), -1)
    errors, fold_weights, predictions = [], [], np.full((len(alphas), *targets.shape), np.nan)
    for train, test in splits:
        for index, alpha in enumerate(alphas):
            fit = spectre.fit(X[train], targets[train], alpha, weights=weights[train], **options)
            predictions[index, test] = fit.predict(X[test])
        errors.append(np.average((predictions[:, test] - targets[test]) ** 2, 1, weights[test]))
        fold_weights.append(weights[test].sum())
    return np.array(errors), np.array(fold_weights), predictions


def summarize_errors(errors, fold_weights):
    """Return the weighted mean of the folds' errors, and its standard error."""
    mean_error = np.tensordot(fold_weights, errors, 1) / fold_weights.sum()
    variance = np.tensordot(fold_weights, (errors - mean_error) ** 2, 1) / fold_weights.sum()
    return mean_error, np.sqrt(variance / (len(fold_weights) - 1))


def build_splits(fold_ids):
    return [
        (np.flatnonzero(fold_ids != fold), np.flatnonzero(fold_ids == fold))
        for fold in np.unique(fold_ids)
    ]


@pytest.mark.parametrize("kind", DATA_GENERATORS)
@pytest.mark.parametrize(("output_count", "intercept"), [(None, True), (None, False), (5, True)])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_cross_validate_matches_separate_fits(kind, output_count, intercept, l1_ratio):
    X, y = DATA_GENERATORS[kind](output_count)
    rng = np.random.default_rng(0)
    fold_ids = rng.integers(4, size=len(y))
    weights = rng.random(len(y)) * (np.arange(len(y)) % 7 > 0)
    options = {"l1_ratio": l1_ratio, "intercept": intercept}
    alphas = ALPHAS[:-1] if "sparse" in kind and l1_ratio == 1 else ALPHAS
    cv = spectre.cross_validate(X, y, alphas, folds=fold_ids, weights=weights, tol=1e-13, **options)
    assert_path_optimal(cv.path, X, y, weights, intercept, tol=1e-11)
    for path, (train, _) in zip(cv.fold_paths, build_splits(fold_ids), strict=True):
        assert_path_optimal(path, X[train], y[train], weights[train], intercept, tol=1e-11)
    if kind == "sparse" and l1_ratio == 1:
        return  # Rare features coincide within a fold, so the lasso's test error is not unique.
    errors, fold_weights, predictions = fit_folds_separately(
        X, y, build_splits(fold_ids), alphas, weights, **options
    )
    mean_error, standard_error = summarize_errors(errors.sum(axis=2), fold_weights)
    assert_allclose(cv.mean_error, mean_error, rtol=1e-5)
    assert_allclose(cv.standard_error, standard_error, rtol=1e-4)
    best_index = mean_error.argmin()
    assert cv.alpha_min == cv.best.alpha == alphas[best_index]
    assert cv.alpha_1se == max(
        np.array(alphas)[mean_error <= mean_error[best_index] + standard_error[best_index]]
    )
    assert_allclose(cv.predictions, predictions[best_index].reshape(y.shape), atol=1e-4)
    assert_array_equal(cv.best.coef, cv.path[best_index].coef)


def test_cross_validate_matches_scikit_learn():
    X, y = make_regression(100, 30)
    options = {"alphas": ALPHAS, "l1_ratio": [0.1, 0.6, 1.0]}
    expected = ElasticNetCV(cv=KFold(5), tol=1e-12, max_iter=10**5, **options).fit(X, y)
    cv = spectre.cross_validate(X, y, folds=KFold(5), tol=1e-12, **options)
    assert (cv.alpha_min, cv.l1_ratio, cv.path.l1_ratio) == (
        expected.alpha_,
        expected.l1_ratio_,
        expected.l1_ratio_,
    )
    assert_allclose(list(cv.least_errors.values()), expected.mse_path_.mean(axis=2).min(axis=1))
    assert_allclose(cv.best.coef, expected.coef_, atol=1e-6)


@pytest.mark.parametrize(
    "splitter",
    [
        TimeSeriesSplit(3),
        ShuffleSplit(3, train_size=0.5, random_state=0),
        RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
    ],
)
def test_cross_validate_accepts_splitters_that_do_not_partition_the_rows(splitter):
    X, y = make_regression()
    cv = spectre.cross_validate(X, y, ALPHAS, l1_ratio=1, folds=splitter)
    errors, fold_weights, predictions = fit_folds_separately(
        X, y, splitter.split(X), ALPHAS, np.ones(60), l1_ratio=1
    )
    assert_allclose(cv.mean_error, summarize_errors(errors[..., 0], fold_weights)[0], rtol=1e-5)
    assert_array_equal(np.isnan(cv.predictions), np.isnan(predictions[0, :, 0]))


def test_per_output_matches_separate_cross_validations_for_each_rule():
    X, y = make_regression(80, 20, output_count=3)
    y[:, 1] = np.random.default_rng(0).normal(size=80)
    for rule, name in [("min", "alpha_min"), ("1se", "alpha_1se")]:
        options = {"alphas": ALPHAS, "l1_ratio": 1, "rule": rule}
        cv = spectre.cross_validate(X, y, per_output=True, **options)
        separate_results = [spectre.cross_validate(X, target, **options) for target in y.T]
        assert (
            cv.best.alpha.tolist()
            == getattr(cv, name).tolist()
            == [getattr(result, name) for result in separate_results]
        )
        assert len(set(cv.best.alpha)) > 1
        assert_allclose(cv.mean_error.T, [result.mean_error for result in separate_results])
        assert_allclose(cv.best.coef, [result.best.coef for result in separate_results], atol=1e-9)
        assert_allclose(
            cv.predictions.T, [result.predictions for result in separate_results], atol=1e-9
        )
        assert "3 outputs" in repr(cv)


@pytest.mark.parametrize("kind", ["tall", "wide"])
def test_default_l1_ratio_makes_the_result_invariant_to_target_units(kind):
    X, y = DATA_GENERATORS[kind](None)
    large_scale = spectre.cross_validate(X, 1e5 * y)
    small_scale = spectre.cross_validate(X, 100 * y)
    assert small_scale.l1_ratio == pytest.approx(100 * y.std() / (1 + 100 * y.std()))
    assert_array_equal(large_scale.best.support, small_scale.best.support)
    assert_allclose(large_scale.best.coef, 1e3 * small_scale.best.coef, rtol=1e-6)


@pytest.mark.parametrize("kind", ["tall", "wide"])
def test_cross_validate_treats_integer_weights_as_repeated_rows(kind):
    X, y = DATA_GENERATORS[kind](None)
    weights, fold_ids = np.arange(len(y)) % 4, np.arange(len(y)) % 5
    weighted = spectre.cross_validate(X, y, weights=weights, folds=fold_ids, tol=1e-12)
    repeated = spectre.cross_validate(
        X.repeat(weights, 0), y.repeat(weights), folds=fold_ids.repeat(weights), tol=1e-12
    )
    for name in ("alphas", "l1_ratio", "mean_error", "standard_error", "alpha_1se"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), rtol=1e-5)


def test_cross_validate_extends_only_the_default_grid():
    X, _ = make_regression(200, 8)
    y = X @ np.arange(8) + 1e-3 * np.random.default_rng(1).normal(size=200)
    cv = spectre.cross_validate(X, y)
    assert len(cv.alphas) == len(cv.path) == len(cv.mean_error) == len(cv.fold_paths[0]) > 100
    assert cv.mean_error.min() < 2e-6
    assert_allclose(np.diff(np.log(cv.alphas)), np.log(cv.alphas[1] / cv.alphas[0]))
    assert_path_optimal(cv.path, X, y)
    fixed_grid_cv = spectre.cross_validate(X, y, cv.alphas[:100])
    assert len(fixed_grid_cv.alphas) == 100
    assert_allclose(fixed_grid_cv.mean_error, cv.mean_error[:100])


def test_large_values_in_one_fold_do_not_affect_its_training_path():
    X, y = make_regression()
    fold_ids = np.arange(60) % 3
    X[:, 1] = np.where(fold_ids == 0, 1e9, 0.1)
    cv = spectre.cross_validate(X, y, [0.1, 1e-6, 0], folds=fold_ids, l1_ratio=0.5)
    assert not cv.fold_paths[0].coef[:, 1].any()
    assert_allclose(
        cv.fold_paths[0].coef,
        spectre.fit_path(X[fold_ids > 0], y[fold_ids > 0], [0.1, 1e-6, 0]).coef,
        atol=1e-6,
    )


@pytest.mark.parametrize("shape", [(3000, 300), (300, 3000)])
def test_cross_validate_does_not_depend_on_the_thread_count(shape):
    X, y = make_regression(*shape)
    results = []
    for thread_count in (1, 2, 5):
        with threadpool_limits(thread_count):
            results.append(spectre.cross_validate(X, y, 40))
    for result in results[1:]:
        assert result.alpha_min == pytest.approx(results[0].alpha_min, rel=1e-12)
        assert_allclose(result.mean_error, results[0].mean_error, rtol=1e-10)
        assert_allclose(result.best.coef, results[0].best.coef, atol=1e-10)


def test_folds_depend_on_the_seed_and_accept_labels_and_leave_one_out():
    X, y = make_regression(30, 4)
    first, same_seed, other_seed = (
        spectre.cross_validate(X, y, ALPHAS, seed=seed).mean_error for seed in (0, 0, 1)
    )
    assert_array_equal(first, same_seed)
    assert not np.allclose(first, other_seed)
    labeled_cv = spectre.cross_validate(X, y, ALPHAS, folds=[f"row {index}" for index in range(30)])
    tensor_cv = spectre.cross_validate(torch.tensor(X), torch.tensor(y), ALPHAS, folds=30)
    assert tensor_cv.predictions.dtype == torch.float64
    assert_allclose(tensor_cv.mean_error, labeled_cv.mean_error)


def test_cross_validate_has_zero_error_for_a_constant_target():
    cv = spectre.cross_validate(make_regression()[0], np.full(60, 0.1))
    assert not cv.mean_error.any()
    assert (cv.best.intercept, len(cv.alphas)) == (0.1, 100)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"folds": 61}, ValueError, r"more folds \(61\) than rows \(60\)"),
        ({"folds": 1}, ValueError, "at least 2 folds"),
        ({"folds": np.zeros(60)}, ValueError, "at least 2 folds"),
        ({"folds": np.arange(59) % 3}, ValueError, "60 rows, but folds has 59"),
        ({"folds": [np.nan] + [0, 1] * 29 + [0]}, ValueError, r"NaN at folds\[0\]"),
        ({"folds": 2.5}, TypeError, "folds must be"),
        (
            {"folds": np.arange(60) % 3, "weights": np.arange(60) % 3},
            ValueError,
            "Fold 0 .* no weight",
        ),
        (
            {"weights": np.arange(60) < 3},
            ValueError,
            r"more folds \(5\) than rows with weight \(3\)",
        ),
        ({"rule": "1SE"}, ValueError, "Did you mean '1se'"),
        ({"l1_ratio": []}, ValueError, "l1_ratio is empty"),
        ({"l1_ratio": [0.5, 2]}, ValueError, "l1_ratio must be between"),
        ({"seed": -1}, ValueError, "seed"),
    ],
)
def test_cross_validate_rejects_invalid_options(options, error, message):
    with pytest.raises(error, match=message):
        spectre.cross_validate(*make_regression(), **options)


def test_repeated_folds_do_not_shrink_the_standard_error():
    X, y = make_regression(200)
    splits = list(KFold(5, shuffle=True, random_state=0).split(X))
    once, repeated = (
        spectre.cross_validate(X, y, ALPHAS, folds=splits * count) for count in (1, 20)
    )
    assert_allclose(repeated.standard_error, once.standard_error, rtol=1e-5)
    assert repeated.alpha_1se == once.alpha_1se
    for splitter in (
        RepeatedKFold(n_splits=5, n_repeats=20, random_state=0),
        ShuffleSplit(100, test_size=0.2, random_state=0),
    ):
        result = spectre.cross_validate(X, y, ALPHAS, folds=splitter)
        row_errors = (y - once.predictions) ** 2
        actual = result.standard_error[once.mean_error.argmin()]
        assert actual == pytest.approx(row_errors.std() / np.sqrt(200), rel=0.2)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        iter,
        lambda splits: [[train.tolist(), torch.tensor(test)] for train, test in splits],
        lambda splits: [[np.isin(range(60), rows) for rows in pair] for pair in splits],
    ],
)
@pytest.mark.parametrize("splitter", [KFold(2), KFold(7), TimeSeriesSplit(3)])
def test_index_pairs_match_their_splitter(splitter, convert):
    X, y = make_regression()
    result = spectre.cross_validate(X, y, ALPHAS, folds=convert(splitter.split(X)))
    expected = spectre.cross_validate(X, y, ALPHAS, folds=splitter)
    assert_array_equal(result.mean_error, expected.mean_error)


@pytest.mark.parametrize("pair", [([0], [60]), ([0.5], [1]), ([0], [1], [2]), ([[0]], [1])])
def test_cross_validate_names_the_invalid_index_pair(pair):
    with pytest.raises(ValueError, match=r"folds\[1\] must be a \(train, test\) pair"):
        spectre.cross_validate(*make_regression(), folds=[([0, 1], [2]), pair])


@pytest.mark.parametrize("fanout", [2, 3, 32])
def test_leave_one_out_errors_match_separate_fits(fanout, monkeypatch):
    monkeypatch.setattr("spectre.subproblem.gram_model._FANOUT", fanout)
    X, y = make_regression(41, 4)
    cv = spectre.cross_validate(X + 1e3, y, [0.1], l1_ratio=0.5, folds=41)
    fits = [spectre.fit(np.delete(X, i, 0), np.delete(y, i), 0.1) for i in range(41)]
    errors = [(fit.predict(X[i : i + 1])[0] - y[i]) ** 2 for i, fit in enumerate(fits)]
    assert cv.mean_error[0] == pytest.approx(np.mean(errors), rel=1e-8)
