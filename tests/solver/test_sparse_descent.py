"""Descent on sparse features without a Gram block: momentum, and merged duplicates."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import spectre
from spectre.solver.quadratic import residual_descent, sparse_set
from tests.oracle import assert_path_optimal
from tests.recording import record_calls


@pytest.fixture
def sweep_calls(monkeypatch):
    """Force descent, and return a list of the features and the sweeps of each kernel call."""
    monkeypatch.setattr(sparse_set, "_MAX_GRAM_SIZE", 0)
    return record_calls(
        monkeypatch, residual_descent, "run_sweeps", lambda args, result: (len(args[1]), result[0])
    )


def make_word_counts(rng, row_count=300, feature_count=2500):
    """Most words are rare, so many columns are proportional, some with opposite signs."""
    columns = (feature_count * rng.random(10 * row_count) ** 2).astype(int)
    entries = rng.integers(1, 3, len(columns)), (np.arange(len(columns)) % row_count, columns)
    X = scipy.sparse.csc_array(entries, (row_count, feature_count), float)
    X = X * rng.choice([-1.0, 1.0], feature_count)
    return X.tocsc(), X[:, :40] @ rng.normal(size=40) + rng.normal(size=row_count)


@pytest.mark.parametrize("seed", range(12))
def test_path_is_optimal_with_random_options(seed, sweep_calls, monkeypatch):
    monkeypatch.setattr(sparse_set, "_FAST_SWEEP_COUNT", 0)
    X, y = make_word_counts(rng := np.random.default_rng(seed))
    choices = {
        "weights": rng.integers(3, size=300).astype(float),
        "intercept": False,
        "penalty_factor": np.append(0, rng.choice([1.0, 2.0], 2499)),
        "lower": rng.choice([-np.inf, 0, -0.05], 2500),
        "upper": rng.choice([np.inf, np.inf, 0.05], 2500),
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.3}
    options["standardize"] = seed % 4 > 0
    path = spectre.fit_path(X, y, 6, l1_ratio=(1, 0.9, 0.3)[seed % 3], **options)
    assert sweep_calls
    assert_path_optimal(path, X, y, **options)


def test_proportional_features_share_their_effect_equally(sweep_calls):
    X, y = make_word_counts(np.random.default_rng(0))
    fit = spectre.fit(X, y, 0.02, l1_ratio=0.9, standardize=True)
    assert sweep_calls[-1][0] < 0.9 * len(fit.support)
    assert_allclose(
        fit.coef, spectre.fit(X.toarray(), y, 0.02, l1_ratio=0.9, standardize=True).coef, atol=1e-9
    )


def test_lasso_near_interpolation_takes_few_sweeps(sweep_calls):
    X, y = make_word_counts(np.random.default_rng(0))
    path = spectre.fit_path(X, y, 20, l1_ratio=1, standardize=True)
    assert path.converged.all()
    assert len(path[-1].support) > 250
    assert sum(count for _, count in sweep_calls) < 4000
