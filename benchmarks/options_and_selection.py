"""Benchmarks of the path options, `ElasticNetCV` and stability selection."""

import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn import linear_model

import spectre
from benchmarks import workloads
from benchmarks.problem import Problem
from benchmarks.solvers import REPOSITORY_ROOT, install_solver
from benchmarks.timing import measure_interleaved_ms, measure_min_ms
from spectre.sklearn import ElasticNetCV


def benchmark_options(data_directory):
    """The table shows the time of a path with each option, as a multiple of the baseline time.

    The penalty factors are within 1% of 1, and the bounds and `max_features` are never reached,
    so the problem is equally difficult. `relax` adds one least-squares refit per alpha.
    """
    print("| workload | baseline (ms) | `standardize` | `penalty_factor` "
          "| two unpenalized features | bounds | `max_features` | pandas | `relax` |")  # fmt: skip
    print("|---" + "|--:" * 8 + "|")
    for name, (X, y) in workloads.iter_workloads(data_directory, exclude="mice"):
        n_features, is_dense = X.shape[1], not scipy.sparse.issparse(X)
        fit_path = partial(spectre.fit_path, y=y, alphas=workloads.build_alpha_grid(X, y, 0.5))
        least_correlated = np.argsort(abs(X.T @ (y - y.mean())))[:2]
        is_unpenalized = np.isin(np.arange(n_features), least_correlated)
        random_factors = np.random.default_rng(0).uniform(0.99, 1.01, n_features)
        functions = [
            partial(fit_path, X),
            partial(fit_path, X, standardize=True) if is_dense else None,
            partial(fit_path, X, penalty_factor=random_factors),
            partial(fit_path, X, penalty_factor=1.0 - is_unpenalized),
            partial(fit_path, X, lower=-100, upper=100),
            partial(fit_path, X, max_features=n_features),
            partial(fit_path, pd.DataFrame(X, copy=False)) if is_dense else None,
            partial(fit_path, X, relax=0.5),
        ]
        baseline_ms, *option_times_ms = measure_interleaved_ms(functions)
        cells = (f"{time_ms / baseline_ms:.2f}" if time_ms else "" for time_ms in option_times_ms)
        print(f"| {name} | {baseline_ms:,.1f} | {' | '.join(cells)} |")


def benchmark_estimators(data_directory):
    """The table compares scikit-learn's and Spectre's default `ElasticNetCV`, omitting `mice`."""
    print("| workload | scikit-learn (ms) | Spectre (ms) | speedup |\n|---|--:|--:|--:|")
    speedups = []
    for name, (X, y) in workloads.iter_workloads(data_directory, exclude="mice"):
        spectre_ms = measure_min_ms(partial(ElasticNetCV().fit, X, y), 3)
        with warnings.catch_warnings(action="ignore"):  # scikit-learn often reaches `max_iter`.
            peer_ms = measure_min_ms(
                partial(linear_model.ElasticNetCV().fit, X, y), 1 if spectre_ms > 100 else 3
            )
        speedups.append(peer_ms / spectre_ms)
        print(f"| {name} | {peer_ms:,.0f} | {spectre_ms:,.1f} | {speedups[-1]:.1f}× |")
    print(f"| **geometric mean** | | | **{geometric_mean(speedups):.1f}×** |")


def benchmark_stability(data_directory):
    """Compare with a glmnet loop on 500 subsamples of `riboflavin`. Both stop at 17 features."""
    data = workloads.load_workload("riboflavin", data_directory)
    if data is None or not (glmnet := install_solver("glmnet")):
        print("Skipped: riboflavin.npz or glmnet is not available.")
        return
    print("| `l1_ratio` | glmnet (ms) | Spectre (ms) | speedup |\n|--:|--:|--:|--:|")
    script_file = REPOSITORY_ROOT / "benchmarks" / "stability.R"
    with tempfile.TemporaryDirectory() as temporary_directory:
        Problem(*data, np.zeros(1)).write_files(directory := Path(temporary_directory) / "problem")
        for l1_ratio in (0.5, 1):
            command = [glmnet.command[0], script_file, directory, str(l1_ratio)]
            peer_ms = 1e3 * float(subprocess.check_output(command))
            spectre_ms = measure_min_ms(
                partial(spectre.stability_selection, *data, l1_ratio=l1_ratio, subsamples=500), 3
            )
            speedup = peer_ms / spectre_ms
            print(f"| {l1_ratio} | {peer_ms:,.0f} | {spectre_ms:,.0f} | {speedup:.1f}× |")
