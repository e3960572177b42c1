"""Cross-validation and stability selection of every family."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.model_selection import StratifiedKFold

import spectre
from tests.families.oracle import FAMILIES, compute_loss, make_family_problem

FOLD_IDS, ALPHAS, WEIGHTS = np.arange(80) % 4, [0.1, 0.03], 1.0 + np.arange(80) % 3


def compute_c_index(y, risks, weights, strata):
    """Compare all pairs of rows."""
    (start, stop, event), is_event = y.T, y[:, 2] == 1
    is_later = (stop > stop[:, None]) | ((stop == stop[:, None]) & (event == 0))
    pairs = is_event[:, None] & is_later & (start < stop[:, None]) & (strata == strata[:, None])
    pair_weights = pairs * np.outer(weights, weights)
    return (pair_weights * (1 + np.sign(risks[:, None] - risks)) / 2).sum() / pair_weights.sum()


def compute_error(scoring, fit, X, y, options, is_test):
    """Return the error of a fold's `fit` from its definition."""
    family, offset, weights = options["family"], options["offset"], WEIGHTS * is_test
    eta = fit.decision_function(X, offset=offset).reshape(80, -1)
    if scoring == "c_index":
        return 1 - compute_c_index(y, eta[:, 0], weights, options["strata"])
    if family == "cox":
        losses = [
            compute_loss(family, y, eta, w, strata=options["strata"], ties=options["ties"])[0]
            for w in (WEIGHTS, WEIGHTS - weights)
        ]
        return 2 * (losses[0] - losses[1]) / weights.sum()
    if scoring == "deviance":
        return 2 * compute_loss(family, y, eta, weights)[0] / weights.sum()
    mean = predictions = fit.predict(X, offset=offset)
    if scoring == "misclassification":
        return np.average(predictions != y, weights=weights)
    if fit.classes is not None:
        mean = fit.predict_proba(X, offset=offset)[:, 1 if family == "binomial" else slice(None)]
    if scoring == "auc":
        return 1 - metrics.roc_auc_score(y, mean, sample_weight=weights, multi_class="ovr")
    errors = np.abs((np.eye(3)[y] if family == "multinomial" else y) - mean)
    return np.average(errors ** {"mse": 2, "mae": 1}[scoring], 0, weights).sum()


@pytest.mark.parametrize(
    ("family", "scoring"),
    [
        *((family, "deviance") for family in FAMILIES),
        *(
            (family, name)
            for family in FAMILIES[:2]
            for name in ("misclassification", "auc", "mse")
        ),
        *[
            ("poisson", "mse"),
            ("gamma", "mae"),
            ("gaussian", "mae"),
            ("gaussian", "mse"),
            ("cox", "c_index"),
        ],
    ],
)
def test_mean_error_matches_separate_fits_with_offset_and_weights(family, scoring):
    (X, y), rng = make_family_problem(family), np.random.default_rng(1)
    options = {
        "family": family,
        "offset": rng.normal(size=(80, 3) if family == "multinomial" else 80) / 2,
    }
    options |= {"l1_ratio": 0.5, "standardize": True, "tol": 0}
    if family == "cox":
        y = np.column_stack([y[:, 0] - rng.choice([2, 100], 80), y])
        options |= {"strata": np.arange(80) // 50, "ties": "efron"}
    cv = spectre.cross_validate(
        X, y, ALPHAS, folds=FOLD_IDS, weights=WEIGHTS, scoring=scoring, **options
    )
    errors = np.zeros((4, 2))
    for fold, is_test in enumerate(np.arange(4)[:, None] == FOLD_IDS):
        path = spectre.fit_path(X, y, ALPHAS, weights=WEIGHTS * ~is_test, **options)
        errors[fold] = [compute_error(scoring, fit, X, y, options, is_test) for fit in path]
        best = path[ALPHAS.index(cv.best.alpha)]
        expected = (best.predict if best.classes is None else best.predict_proba)(
            X, offset=options["offset"]
        )
        assert_allclose(
            cv.predictions[is_test],
            expected[is_test, 1 if family == "binomial" else ...],
            rtol=1e-6,
        )
    assert_allclose(cv.mean_error, np.average(errors, 0, np.bincount(FOLD_IDS, WEIGHTS)), rtol=1e-7)


@pytest.mark.parametrize("family", ["binomial", "multinomial", "cox"])
def test_scoring_function_receives_each_fold(family):
    X, y = make_family_problem(family)
    calls = []

    def record_call(y, eta, weights):
        calls.append((y, eta, weights))
        return np.abs(eta).mean()

    cv = spectre.cross_validate(
        X, y, [0.05], family=family, folds=FOLD_IDS, weights=WEIGHTS, scoring=record_call
    )
    (call,) = [call for call in calls if np.array_equal(call[0], y[FOLD_IDS == 2])]
    assert_allclose(call[1], cv.fold_paths[2][0].decision_function(X[FOLD_IDS == 2]))
    assert_allclose(call[2], WEIGHTS[FOLD_IDS == 2])
    errors, fold_weights = zip(
        *((np.abs(eta).mean(), weights.sum()) for _, eta, weights in calls), strict=True
    )
    assert cv.mean_error[0] == pytest.approx(np.average(errors, weights=fold_weights))


@pytest.mark.parametrize("family", ["binomial", "multinomial", "cox"])
def test_fold_count_is_stratified(family):
    X, y = make_family_problem(family)
    counts = []

    def count_classes(y, eta, weights):
        counts.append(np.bincount((y[:, 1] if family == "cox" else y).astype(int)))
        return 0.0

    for folds in 5, StratifiedKFold(5):
        counts.clear()
        spectre.cross_validate(X, y, [0.1], family=family, folds=folds, scoring=count_classes)
        assert np.ptp(counts, axis=0).max() <= 1


@pytest.mark.parametrize("scoring", ["deviance", "auc"])
@pytest.mark.parametrize("family", ["binomial", "multinomial"])
def test_class_with_one_row_gives_finite_errors_over_all_classes(family, scoring):
    X, y = make_family_problem(family)
    y = np.where(np.arange(80) == 7, 9, y * (family == "multinomial"))
    cv = spectre.cross_validate(X, y, 20, family=family, scoring=scoring)
    assert np.isfinite(cv.mean_error).all()
    assert all(path.classes.tolist() == np.unique(y).tolist() for path in cv.fold_paths)


@pytest.mark.parametrize("family", ["poisson", "cox"])
def test_single_positive_row_gives_finite_errors(family):
    X, y = make_family_problem("cox")
    y[:, 1] = np.arange(80) == 7
    cv = spectre.cross_validate(X, y if family == "cox" else y[:, 1], 10, family=family)
    assert np.isfinite(cv.mean_error).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_default_grid_reaches_features_of_small_scale(family):
    X, y = make_family_problem(family, 300)
    expected = spectre.cross_validate(X, y, 30, family=family, standardize=True)
    cv = spectre.cross_validate(X * np.where(np.arange(7) < 4, 1e-3, 1e3), y, 30, family=family)
    assert cv.l1_ratio == 0.5
    assert cv.mean_error.min() < expected.mean_error.min() + 0.2 * np.ptp(expected.mean_error)


def test_relax_list_and_per_output_apply_to_other_families():
    X, y = make_family_problem("poisson", output_count=2)
    options = {"alphas": ALPHAS, "family": "poisson", "relax": [1.0], "folds": FOLD_IDS}
    cv = spectre.cross_validate(X, y, per_output=True, **options)
    assert_allclose(cv.mean_error[:, 1], spectre.cross_validate(X, y[:, 1], **options).mean_error)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("poisson", {"scoring": "auc"}, "does not apply to family='poisson'"),
        ("cox", {"scoring": "mse"}, "choices are: deviance, c_index"),
        ("binomial", {"scoring": "roc_auc"}, "Unknown scoring"),
        ("binomial", {"scoring": lambda *_: np.nan}, "returned NaN"),
        ("multinomial", {"per_output": True}, "share one alpha"),
    ],
)
def test_invalid_scoring_raises(family, options, message):
    with pytest.raises(ValueError, match=message):
        spectre.cross_validate(*make_family_problem(family), 3, family=family, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_stability_selection_finds_only_informative_features(family):
    X, y = make_family_problem(family, 600, 30, seed=2)
    result = spectre.stability_selection(X, y, 30, family=family, subsamples=10, max_features=3)
    assert result.frequency.sum() == pytest.approx(3)
    assert set() < set(result.selected) <= {0, 1, 2, 3}
