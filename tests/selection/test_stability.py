import inspect

import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import lars_path
from threadpoolctl import threadpool_limits

import spectre
from tests.oracle import load_dataset


def generate_data(row_count=120, feature_count=300):
    """Return data in which only features 3, 7 and 11 have nonzero coefficients."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, feature_count))
    return X, X[:, [3, 7, 11]] @ [2, -2, 1.5] + rng.standard_normal(row_count)


def test_stability_selection_finds_the_true_features_at_the_documented_threshold():
    result = spectre.stability_selection(*generate_data(), subsamples=40)
    assert result.selected.tolist() == [3, 7, 11]
    assert result.threshold == (1 + 15**2 / 300) / 2
    assert result.frequency.sum() == pytest.approx(15)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_frequency_counts_the_first_features_of_the_lars_path(convert):
    X, y = generate_data()
    expected = np.zeros(300)
    for subsample_index in range(30):
        row_indices = np.random.default_rng([5, subsample_index]).choice(120, 60, replace=False)
        X_half, y_half = X[row_indices], y[row_indices]
        path = lars_path(X_half - X_half.mean(0), y_half - y_half.mean(), method="lasso")[2]
        entry_steps = np.where(path.any(1), (path != 0).argmax(1), np.inf)
        expected[np.argsort(entry_steps)[:12]] += 1 / 30
    result = spectre.stability_selection(
        convert(X), y, l1_ratio=1, subsamples=30, max_features=12, seed=5, standardize=False
    )
    np.testing.assert_allclose(result.frequency, expected)


def test_suggested_false_positives_is_accepted():
    X, y = generate_data(feature_count=19)
    with pytest.raises(ValueError, match=r"Raise false_positives to 5\.27 or more"):
        spectre.stability_selection(X, y, max_features=10)
    result = spectre.stability_selection(X, y, max_features=10, false_positives=5.27, subsamples=4)
    assert result.threshold <= 1


def test_false_positive_bound_holds_on_noise():
    rng = np.random.default_rng(0)
    datasets = [(rng.standard_normal((40, 100)), rng.standard_normal(40)) for _ in range(8)]
    results = [spectre.stability_selection(X, y, subsamples=25) for X, y in datasets]
    assert sum(len(result.selected) for result in results) <= 8


def test_frequency_is_invariant_to_target_units_threads_sparsity_and_zero_weight_rows():
    X, y = generate_data(feature_count=1000)
    expected = spectre.stability_selection(X, y, subsamples=10).frequency
    with threadpool_limits(1):
        assert (spectre.stability_selection(X, 1e4 * y, subsamples=10).frequency == expected).all()
    padded = scipy.sparse.csr_array(np.vstack([X, X[:5]])), np.r_[y, y[:5] + 9]
    result = spectre.stability_selection(*padded, subsamples=10, weights=np.arange(125) < 120)
    assert (result.frequency == expected).all()


@pytest.mark.parametrize(
    "options",
    [{"lower": 0}, {"intercept": False}, {"standardize": True, "weights": np.arange(120)}],
)
def test_entry_kernel_on_dense_data_matches_the_general_solver_on_sparse_data(options):
    X, y = generate_data()
    X = X * np.linspace(1, 2, 300) + 0.3
    options = options | {"subsamples": 10}
    dense_result = spectre.stability_selection(X, y, **options)
    sparse_result = spectre.stability_selection(scipy.sparse.csr_array(X), y, **options)
    assert np.array_equal(dense_result.frequency, sparse_result.frequency)


@pytest.mark.parametrize("joint", [False, True])
def test_stability_selection_applies_factors_and_bounds_with_multiple_outputs(joint):
    X, y = generate_data()
    factor = np.ones(300)
    factor[[0, 3]] = 0, np.inf
    options = {"penalty_factor": factor, "lower": 0, "standardize": True, "joint": joint}
    result = spectre.stability_selection(X, np.c_[y, y + X[:, 20]], subsamples=20, **options)
    assert result.frequency[[0, 3, 7]].tolist() == [1, 0, 0]
    assert result.frequency.sum() == pytest.approx(1 + result.max_features)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_features": 30}, "above 1. Raise false_positives to 3.00 .* max_features to 17"),
        ({"l1_ratio": 0}, "l1_ratio above 0"),
        ({"relax": 1}, "relax"),
        ({"subsamples": 0}, "subsamples must be at least 1"),
        ({"false_positives": 0}, "false_positives must be positive"),
        ({"weights": np.arange(120) < 3}, "at least 4 rows"),
    ],
)
def test_stability_selection_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        spectre.stability_selection(*generate_data(), **options)


def test_default_result_does_not_depend_on_feature_units():
    X, y = generate_data()
    scales = 10 ** np.random.default_rng(1).uniform(-6, 6, 300)
    expected = spectre.stability_selection(X, y, subsamples=20)
    scaled = spectre.stability_selection(X * scales, y, subsamples=20)
    assert np.array_equal(scaled.frequency, expected.frequency)
    assert inspect.signature(spectre.stability_selection).parameters["standardize"].default is True


def test_unstandardized_path_reaches_features_of_small_scale():
    X, y = generate_data()
    X[:, 0] *= 1e6
    result = spectre.stability_selection(X, y, subsamples=20, standardize=False)
    assert result.selected.tolist() == [0, 3, 7, 11]


def test_false_positive_bound_holds_on_riboflavin_with_permuted_target():
    X, y = load_dataset("riboflavin")
    targets = (np.random.default_rng(seed).permutation(y) for seed in range(6))
    results = [spectre.stability_selection(X, target, subsamples=50) for target in targets]
    assert np.mean([len(result.selected) for result in results]) <= 1
