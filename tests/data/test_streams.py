"""Streams of batches, in each storage mode: rows, moments and out of core."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

import spectre
from spectre.data.hashing import compute_row_hashes
from spectre.parametric import ElasticLinear
from tests.oracle import assert_optimal, assert_path_optimal, make_regression
from tests.test_options import make_option_sets, make_problem


class ShufflingLoader:
    """A loader that reshuffles in each pass, and reuses one buffer for all batches of `X`.

    Each pass shifts row 3 by a further `noise`.
    """

    def __init__(self, X, y, weights=None, batch_size=16, noise=0.0):
        self.X, self.y = X, y
        self.weights = np.ones(len(y)) if weights is None else weights
        self.batch_size, self.noise, self.pass_count = batch_size, noise, 0

    def __iter__(self):
        self.pass_count += 1
        buffer = np.empty((self.batch_size, self.X.shape[1]))
        order = np.random.default_rng(self.pass_count).permutation(len(self.y))
        for start in range(0, len(order), self.batch_size):
            indices = order[start : start + self.batch_size]
            batch_X = buffer[: len(indices)]
            batch_X[:] = self.X[indices] + self.noise * self.pass_count * (indices == 3)[:, None]
            yield batch_X, self.weights[indices], self.y[indices]


def force_storage_mode(monkeypatch, mode):
    if mode != "rows":
        monkeypatch.setattr("spectre.data.stream_loading._MIN_CHUNK_SIZE", 1)
    if mode == "out_of_core":
        monkeypatch.setattr("spectre.data.stream_loading.fits_in_memory", lambda byte_count: False)
        for module in ("stream_loading", "sources"):
            monkeypatch.setattr(f"spectre.data.{module}.OUT_OF_CORE_CHUNK_SIZE", 500)


@pytest.fixture(params=["rows", "moments", "out_of_core"])
def storage_mode(request, monkeypatch):
    force_storage_mode(monkeypatch, request.param)
    return request.param


@pytest.mark.parametrize("name", make_option_sets(1, 5))
def test_fit_on_stream_is_optimal_for_each_storage_mode_and_option(storage_mode, name):
    (X, y), options = make_problem((150, 30)), make_option_sets(150, 30)[name]
    loader = ShufflingLoader(X + 1e4, y, options.get("weights"))
    if not options.get("intercept", True):
        loader = ShufflingLoader(X, y)
    for alpha in (0.1, 0):
        fit = spectre.fit(loader, alpha=alpha, **options | {"weights": None})
        assert_optimal(fit, loader.X, y, **options)
    assert (loader.pass_count == 2) == (storage_mode != "out_of_core")


@pytest.mark.parametrize("intercept", [True, False])
def test_cross_validate_on_stream_assigns_folds_by_row_hash(storage_mode, intercept):
    (X, y), weights = make_regression(200, 12, 2), np.arange(200) % 3
    options = {
        "alphas": 8,
        "standardize": True,
        "intercept": intercept,
        "relax": [0, 1],
        "tol": 1e-12,
    }
    fold_ids = compute_row_hashes(X, y, 3) % 4
    expected = spectre.cross_validate(X, y, folds=fold_ids, weights=weights, **options)
    loader = ShufflingLoader(X, y, weights)
    cv = spectre.cross_validate(loader, folds=4, seed=3, **options)
    assert_allclose(cv.mean_error, expected.mean_error, rtol=1e-7)
    assert_allclose(cv.best.coef, expected.best.coef, atol=1e-7)
    assert cv.predictions is None
    assert (loader.pass_count == 1) == (storage_mode != "out_of_core")


def test_compute_row_hashes_depends_only_on_values_and_seed():
    X, y = np.random.default_rng(0).integers(0, 2, (4000, 30)) * 1.0, np.zeros((4000, 1))
    hashes = compute_row_hashes(X, y, 0)
    for equivalent_X in (
        np.asfortranarray(X, np.float32),
        scipy.sparse.csc_array(X),
        np.where(X, X, -0.0),
    ):
        assert np.array_equal(compute_row_hashes(equivalent_X, y, 0), hashes)
    assert np.bincount((hashes % 5).astype(int)).min() > 720
    assert np.mean(hashes % 5 == compute_row_hashes(X, y, 1) % 5) < 0.24


def test_fit_path_on_wide_stream_needs_few_passes(monkeypatch):
    monkeypatch.setattr("spectre.data.stream_loading.OUT_OF_CORE_CHUNK_SIZE", 2**20)
    X, y = make_regression(60, 100_000)
    loader = ShufflingLoader(X, y)
    path = spectre.fit_path(loader, alphas=30)
    assert 3 <= loader.pass_count <= 12
    assert_path_optimal([path[10], path[-1]], X, y)


def test_fit_on_sparse_out_of_core_stream_is_optimal(monkeypatch):
    force_storage_mode(monkeypatch, "out_of_core")
    X, y = make_regression(90, 200)
    batches = [(scipy.sparse.csr_array(X[start::5]), y[start::5]) for start in range(5)]
    assert_optimal(spectre.fit(batches, alpha=0.1), X, y)


def test_fit_on_iterator_takes_one_pass_or_raises_before_exhausting_it(storage_mode):
    X, y = make_regression(200, 30)
    batches = iter(ShufflingLoader(X, y))
    if storage_mode != "out_of_core":
        assert_optimal(spectre.fit(batches, alpha=0.1), X, y)
        return
    with pytest.raises(ValueError, match="can be read only once"):
        spectre.fit(batches)
    assert len(list(batches)) == 11


def test_module_fit_rejects_changing_stream_and_keeps_its_weights(monkeypatch):
    force_storage_mode(monkeypatch, "out_of_core")
    module = ElasticLinear(model=torch.nn.Linear(30, 1), alpha=0.1)
    original_weight = module.weight.detach().clone()
    with pytest.raises(ValueError, match="changed between two passes"):
        module.fit(ShufflingLoader(*make_regression(100, 30), noise=1e-9))
    assert torch.equal(module.weight, original_weight)
    assert not module.is_trained


def test_cross_validate_on_long_stream_uses_bounded_memory(monkeypatch):
    monkeypatch.setattr("spectre.data.stream_loading._MIN_CHUNK_SIZE", 2**19)

    def generate_batches():
        rng = np.random.default_rng(0)
        for _ in range(200):
            X = rng.random((20_000, 20))
            yield X, X[:, 0] + rng.random(20_000)

    spectre.cross_validate([next(generate_batches())])
    tracemalloc.start()
    with threadpool_limits(2):
        cv = spectre.cross_validate(generate_batches())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200e6  # The stream totals 670 MB.
    assert cv.best.coef[0] == pytest.approx(1, abs=0.01)


def test_unsupported_folds_and_empty_moments_are_rejected():
    X, y = make_regression()
    for folds in (np.arange(60) % 3, pytest.importorskip("sklearn.model_selection").KFold()):
        with pytest.raises(ValueError, match="folds must be a count"):
            spectre.cross_validate([(X, y)], folds=folds)
    with pytest.raises(ValueError, match="no row hashes to it"):
        spectre.cross_validate([(X[:3], y[:3])])
    with pytest.raises(ValueError, match="Moments has no folds"):
        spectre.cross_validate(spectre.Moments().update(X, y))
    with pytest.raises(ValueError, match="no rows"):
        spectre.fit(spectre.Moments())


@pytest.mark.parametrize("folds", [None, 3])
def test_large_batches_in_a_reused_buffer_give_the_fit_of_the_array(monkeypatch, folds):
    monkeypatch.setattr("spectre.data.stream_loading._MIN_CHUNK_SIZE", 1000)
    monkeypatch.setattr("spectre.data.batches._MIN_UNMERGED_SIZE", 200)
    X, y = make_regression(530, 6)
    loader = ShufflingLoader(X, y, batch_size=50)
    if folds:
        fit = spectre.cross_validate(loader, alphas=[0.05], folds=folds, l1_ratio=0.5).best
    else:
        fit = spectre.fit(loader, alpha=0.05)
    assert loader.pass_count == 1
    assert_allclose(fit.coef, spectre.fit(X, y, 0.05).coef, atol=1e-10)


def test_large_batches_of_mixed_dtypes_are_merged_without_rounding(monkeypatch):
    monkeypatch.setattr("spectre.data.batches._MIN_UNMERGED_SIZE", 1)
    X, y = make_regression(60, 6)
    X[:30] = X[:30].astype(np.float32)
    batches = [(X[:30].astype(np.float32), y[:30]), (np.asfortranarray(X[30:]), y[30:])]
    assert_allclose(spectre.fit(batches, alpha=0.05).coef, spectre.fit(X, y, 0.05).coef, atol=1e-13)
