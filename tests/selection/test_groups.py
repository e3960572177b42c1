"""The option `groups`, and the `rule` of the estimators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold, KFold

import spectre
from spectre.data.folds import build_folds
from spectre.inputs.options import Settings
from spectre.runtime.distributed import Communicator
from spectre.sklearn import LassoCV, LogisticRegressionCV

RNG = np.random.default_rng(0)
# Each subject has four nearly equal rows, and a target that is noise.
SUBJECTS = np.arange(160) % 40
X = RNG.normal(size=(40, 60))[SUBJECTS] + RNG.normal(size=(160, 60)) / 100
y = RNG.normal(size=40)[SUBJECTS]


@pytest.mark.parametrize("folds", [5, GroupKFold(4), SUBJECTS % 3])
def test_groups_prevent_leakage_between_folds(folds):
    assert spectre.cross_validate(X, y).mean_error.min() < 0.2 * y.var()
    cv = spectre.cross_validate(X, y, groups=[f"s{subject}" for subject in SUBJECTS], folds=folds)
    assert cv.mean_error.min() > 0.7 * y.var()


@pytest.mark.parametrize("seed", range(40))
def test_folds_keep_groups_whole_and_spread_a_rare_class(seed):
    rng = np.random.default_rng(seed)
    fold_count = int(rng.integers(2, 7))
    groups = np.arange(rng.integers(12, 40))
    groups = rng.permutation(groups.repeat(rng.integers(3, 9, len(groups))))
    labels = np.zeros(len(groups))
    for group in rng.choice(np.unique(groups), fold_count, replace=False):
        labels[(groups == group).argmax()] = 1
    rows = Settings(family="binomial").validate_rows(groups[:, None], labels).encode_classes()
    tests = build_folds(fold_count, seed, rows, Communicator(), groups).test_indices
    assert sum(len(set(groups[test])) for test in tests) == len(set(groups))
    assert [labels[test].sum() for test in tests] == [1] * fold_count
    assert np.ptp(list(map(len, tests))) <= 16


def test_rows_of_zero_weight_do_not_change_the_folds():
    is_used = SUBJECTS > 6
    weighted = spectre.cross_validate(X, y, [0.1, 0.01], groups=SUBJECTS, weights=1.0 * is_used)
    subset = spectre.cross_validate(X[is_used], y[is_used], [0.1, 0.01], groups=SUBJECTS[is_used])
    assert_allclose(weighted.mean_error, subset.mean_error, rtol=1e-3)


def test_stability_selection_draws_whole_groups():
    repeated = spectre.stability_selection(
        X[:40][SUBJECTS], y, groups=SUBJECTS, subsamples=20, max_features=4
    )
    distinct = spectre.stability_selection(X[:40], y[:40], subsamples=20, max_features=4)
    assert_allclose(repeated.frequency, distinct.frequency)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": np.arange(160) // 40}, "both training and test rows of the group 0"),
        ({"folds": list(KFold(3).split(X))}, "both training and test rows"),
        ({"folds": 41}, r"more folds \(41\) than groups \(40\)"),
        ({"groups": np.where(SUBJECTS == 3, np.nan, SUBJECTS)}, r"groups\[3\]"),
    ],
)
def test_invalid_groups_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        spectre.cross_validate(X, y, **{"groups": SUBJECTS} | options)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (spectre.fit, {"groups": SUBJECTS}),
        (spectre.fit, {"feature_groups": SUBJECTS}),
        (spectre.cross_validate, {"group": SUBJECTS}),
        (spectre.cross_validate, {"groups": np.arange(60)}),
        (spectre.cross_validate, {"groups": object()}),
        (spectre.stability_selection, {"group": SUBJECTS}),
    ],
)
def test_confused_group_option_explains_all_three(function, options):
    with pytest.raises((TypeError, ValueError), match=r"group is .* groups has .* feature_groups"):
        function(X, y, **options)


def test_estimators_apply_the_one_standard_error_rule():
    data = RNG.normal(size=(100, 15))
    target = data[:, 0] + RNG.normal(size=100)
    model = LassoCV(rule="1se").fit(data, target)
    means, best = model.mse_path_.mean(axis=1), model.mse_path_.mean(axis=1).argmin()
    limit = means[best] + model.mse_path_[best].std(ddof=1) / 5**0.5
    assert model.alpha_ == model.alphas_[means <= limit].max() > model.alphas_[best]
    model = LogisticRegressionCV(alphas=30, scoring="neg_log_loss", rule="1se").fit(
        data, target > 0
    )
    errors = -model.scores_[:, 0]
    means, best = errors.mean(axis=0), errors.mean(axis=0).argmin()
    limit = means[best] + errors[:, best].std(ddof=1) / 5**0.5
    assert model.alpha_ == model.alphas_[means <= limit].max() > model.alphas_[best]
