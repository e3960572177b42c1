"""Benchmarks of many outputs, ridge cross-validation, and a large sparse path."""

import time
from functools import partial

import numpy as np
import psutil
import scipy.sparse
from sklearn.linear_model import ElasticNet, RidgeCV

import spectre
from benchmarks import workloads
from benchmarks.runner import MAX_SUBOPTIMALITY
from benchmarks.timing import measure_min_ms, measure_peak_mb


def benchmark_many_outputs(data_directory):
    """Fit 1,000 outputs on 5,000 × 500 data, with about 25 informative features per output."""
    rng = np.random.default_rng(0)
    X, _ = workloads.make_regression(5000, 500, 25)
    signal = X @ (rng.standard_normal((500, 1000)) * (rng.random((500, 1000)) < 0.05))
    Y = signal + signal.std(axis=0) / 3 * rng.standard_normal(signal.shape)
    Y /= Y.std(axis=0)

    def compute_objectives(model, alpha, coef):
        penalty = alpha * (np.abs(coef).sum(axis=1) / 2 + (coef**2).sum(axis=1) / 4)
        return ((Y - model.predict(X)) ** 2).mean(axis=0) / 2 + penalty

    print("| alpha | nonzero coefficients per output | scikit-learn `tol` | scikit-learn (ms) "
          "| Spectre (ms) | speedup |")  # fmt: skip
    print("|--:|--:|--:|--:|--:|--:|")
    for alpha in (0.1, 0.01, 0.001):
        fit = spectre.fit(X, Y, alpha)
        best_objectives = compute_objectives(fit, alpha, fit.coef)
        for tol in np.geomspace(1e-2, 1e-8, 13):
            peer = ElasticNet(alpha, precompute=True, tol=tol, max_iter=10**5).fit(X, Y)
            peer_objectives = compute_objectives(peer, alpha, peer.coef_)
            if (peer_objectives / best_objectives - 1).max() <= MAX_SUBOPTIMALITY:
                break
        peer_ms = measure_min_ms(partial(peer.fit, X, Y), 3)
        spectre_ms = measure_min_ms(partial(spectre.fit, X, Y, alpha), 5)
        mean_support_size = np.count_nonzero(fit.coef) / 1000
        time_cells = f"{peer_ms:.0f} | {spectre_ms:.0f} | {peer_ms / spectre_ms:.1f}×"
        print(f"| {alpha} | {mean_support_size:.0f} | {tol:.0e} | {time_cells} |")
    product_ms = measure_min_ms(lambda: (X.T @ X, X.T @ Y))
    print(f"\nComputing `X.T @ X` and `X.T @ Y` alone takes {product_ms:.0f} ms.")


def benchmark_ridge(data_directory):
    """Compare 5-fold cross-validation of 100 alphas with scikit-learn's `RidgeCV`.

    `RidgeCV` runs with its default, leave-one-out, and on the smaller workloads with `cv=5`.
    """
    print("| workload | Spectre (ms) | leave-one-out (ms) | speedup | `cv=5` (ms) | speedup |")
    print("|---|--:|--:|--:|--:|--:|")
    alphas = np.geomspace(1e2, 1e-3, 100)
    for name, (X, y) in workloads.iter_workloads(data_directory, exclude="movie_reviews"):
        spectre_ms = measure_min_ms(partial(spectre.cross_validate, X, y, alphas, l1_ratio=0), 3)
        cells = []
        # With `cv=5`, `RidgeCV` runs 500 separate fits, which take minutes on large data.
        for cv in (None, 5) if X.size < 2e6 else (None,):
            peer = RidgeCV(alphas * len(y), cv=cv)
            peer_ms = measure_min_ms(partial(peer.fit, X, y), 1 if cv or spectre_ms > 200 else 3)
            cells += [f"{peer_ms:,.1f}", f"{peer_ms / spectre_ms:.1f}×"]
        print(f"| {name} | {spectre_ms:,.1f} | {' | '.join([*cells, '', ''][:4])} |")


def benchmark_large_sparse(data_directory):
    """Fit a default path on a sparse 100,000 × 1,000,000 matrix.

    The matrix has 10 million nonzero entries and 1,000 informative features.
    """
    rng = np.random.default_rng(0)
    n_samples, n_features, nnz = 100_000, 1_000_000, 10_000_000
    indices = rng.integers(n_samples, size=nnz), rng.integers(n_features, size=nnz)
    X = scipy.sparse.csr_array((rng.standard_normal(nnz), indices), (n_samples, n_features))
    signal = X[:, :1000] @ rng.standard_normal(1000)
    y = signal + signal.std() / 3 * rng.standard_normal(n_samples)
    spectre.fit_path(X[:1000, :5000], y[:1000])
    paths, start_time, initial_memory = [], time.perf_counter(), psutil.Process().memory_info().rss
    peak_mb = measure_peak_mb(lambda: paths.append(spectre.fit_path(X, y / y.std())))
    seconds, support_size = time.perf_counter() - start_time, len(paths[0][-1].support)
    growth_mb = (psutil.Process().memory_info().rss - initial_memory) / 1e6
    print(
        f"The path takes {seconds:.0f} s and ends with {support_size:,} nonzero coefficients.\n"
        f"Its grid spans {np.ptp(np.log10(paths[0].alphas)):.1f} decades instead of 2, "
        "to reach the features of the smallest scale.\n"
        f"Peak memory is {peak_mb:.0f} MB, excluding the input. "
        f"Resident memory grows by {growth_mb:.0f} MB."
    )
