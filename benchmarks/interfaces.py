"""Time, peak memory and startup cost of Spectre's interfaces."""

import compileall
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import lightning
import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse
import torch
from sklearn import linear_model

import spectre
from benchmarks import workloads
from benchmarks.timing import measure_interleaved_ms, measure_min_ms, measure_peak_mb
from spectre.parametric import ElasticLinear
from spectre.sklearn import ElasticNet

STARTUP_SCRIPT = (
    "import numpy as np, spectre; X = np.random.default_rng(0).normal(size=(300, 900)); "
    "y = X[:, :40].sum(axis=1); spectre.fit(X, {arguments})"
)
STARTUP_ARGUMENTS = {
    "Gaussian": "y, 0.1",
    "binomial": "y > 0, 0.02, family='binomial'",
    "Cox": "np.c_[np.exp(y / 6), y < 5], 0.05, family='cox'",
    "Gaussian with feature groups": "y, 0.1, feature_groups=np.arange(900) // 5",
}


def benchmark_elastic_linear(data_directory):
    """Compare one fit by `spectre.fit` and by `ElasticLinear.fit`.

    Extra memory is the peak allocation of `spectre.fit`, excluding its input.
    """
    print("| workload | dtype | `spectre.fit` (ms) | `ElasticLinear.fit` (ms) | `X` (MB) "
          "| extra memory (MB) |")  # fmt: skip
    print("|---|---|--:|--:|--:|--:|")
    for name, make_data in workloads.SINGLE_OUTPUT_GENERATORS.items():
        X, y = make_data()
        alpha = workloads.compute_fit_alpha(X, y)
        for dtype in ("float64", "float32"):
            X_cast = X.astype(dtype)
            layer = torch.nn.Linear(X.shape[1], 1, dtype=getattr(torch, dtype))
            module = ElasticLinear(model=layer, alpha=alpha, device="cpu")
            fit_arrays = partial(spectre.fit, X_cast, y, alpha)
            fit_module = partial(module.fit, torch.from_numpy(X_cast), torch.from_numpy(y))
            times_ms = measure_min_ms(fit_arrays, 20), measure_min_ms(fit_module, 20)
            memory_mb = X_cast.nbytes / 1e6, measure_peak_mb(fit_arrays)
            cells = (f"{value:.1f}" for value in (*times_ms, *memory_mb))
            print(f"| {name} | {dtype} | {' | '.join(cells)} |")


def _build_interface_calls(X, y):
    """Return a function to time for each row label of the interface table."""

    def build_module(**options):
        layer = torch.nn.Linear(X.shape[1], 1, dtype=torch.float64)
        return ElasticLinear(model=layer, alpha=0.05, device="cpu", **options)

    def train_module(exact_finish):
        trainer = lightning.Trainer(max_epochs=1, barebones=True, accelerator="cpu")
        module = build_module(exact_finish=exact_finish)
        trainer.fit(module, torch.utils.data.DataLoader(batches, None))

    fit_model = partial(spectre.fit, alpha=0.05)
    tensors = torch.from_numpy(X), torch.from_numpy(y)
    batches = list(zip(*(tensor.chunk(10) for tensor in tensors), strict=True))
    sklearn_estimator = linear_model.ElasticNet(0.05)
    return {
        "`spectre.fit` on arrays": partial(fit_model, X, y),
        "`spectre.fit` on tensors": partial(fit_model, *tensors),
        "`spectre.fit` on a pandas DataFrame": partial(fit_model, pd.DataFrame(X), y),
        "`spectre.fit` on a Polars DataFrame": partial(fit_model, pl.DataFrame(X), y),
        "`spectre.fit` on 10 batches": partial(fit_model, batches),
        "`ElasticLinear.fit`": partial(build_module().fit, *tensors),
        "`spectre.sklearn.ElasticNet`": partial(ElasticNet(0.05).fit, X, y),
        "scikit-learn's `ElasticNet`, looser default `tol`": partial(sklearn_estimator.fit, X, y),
        "`Trainer.fit`, 10 steps, `exact_finish=False`": partial(train_module, False),
        "`Trainer.fit`, 10 steps, `exact_finish=True`": partial(train_module, True),
        "`Fit.predict`": partial((fit := fit_model(X, y)).predict, X),
        "`X @ coef`": partial(np.matmul, X, fit.coef),
    }


def benchmark_interfaces(data_directory):
    """Time one fit through each interface, and prediction, in milliseconds."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    shapes, times_by_label = [(100, 10), (100_000, 200), (500, 20_000)], {}
    for n_samples, n_features in shapes:
        X, y = workloads.make_regression(n_samples, n_features, min(n_features, 30))
        for label, function in _build_interface_calls(X, y / y.std()).items():
            times_by_label.setdefault(label, []).append(measure_interleaved_ms([function], 1.0)[0])
    headings = (f"{n_samples:,} × {n_features:,}" for n_samples, n_features in shapes)
    print(f"| call | {' | '.join(headings)} |\n|---|--:|--:|--:|")
    for label, times_ms in times_by_label.items():
        cells = (f"{time_ms:,.{2 * (time_ms < 10)}f}" for time_ms in times_ms)
        print(f"| {label} | {' | '.join(cells)} |")


def benchmark_scaling(data_directory):
    """Measure how a default path's time and extra memory grow with 10× the rows or features."""
    print("| workload | time (ms) | memory (MB) | time, 10× rows | memory, 10× rows "
          "| time, 10× features | memory, 10× features |")  # fmt: skip
    print("|---" + "|--:" * 6 + "|")

    def make_sparse_regression(n_samples, n_features, n_informative):
        rng = np.random.default_rng(0)
        X = scipy.sparse.random_array((n_samples, n_features), density=5e-4, rng=rng, format="csc")
        signal = X[:, :n_informative] @ rng.standard_normal(n_informative)
        return X, signal + signal.std() / 3 * rng.standard_normal(n_samples)

    generators = workloads.SINGLE_OUTPUT_GENERATORS | {
        "sparse": partial(make_sparse_regression, 10_000, 30_000, 500)
    }
    for name, generator in generators.items():
        n_samples, n_features, n_informative = generator.args
        measurements = []
        for row_factor, feature_factor in ((1, 1), (10, 1), (1, 10)):
            shape = row_factor * n_samples, feature_factor * n_features
            X, y = generator.func(*shape, n_informative, **generator.keywords)
            fit_path = partial(spectre.fit_path, X, y / y.std())
            measurements.append(np.array([measure_min_ms(fit_path, 2), measure_peak_mb(fit_path)]))
            del X, fit_path
        baseline, *scaled_measurements = measurements
        cells = (f"{ratio:.1f}×" for scaled in scaled_measurements for ratio in scaled / baseline)
        print(f"| {name} | {baseline[0]:,.0f} | {baseline[1]:,.0f} | {' | '.join(cells)} |")


def benchmark_startup(data_directory):
    """Time a new process that imports Spectre and runs one 300 × 900 fit.

    The first run compiles the kernels, and later runs load them from the cache.
    """
    compileall.compile_dir(spectre.__path__[0], quiet=1)  # As pip does when it installs a wheel.
    print("| model | first run (s) | later runs (s) |\n|---|--:|--:|")
    for label, arguments in STARTUP_ARGUMENTS.items():
        command = [sys.executable, "-c", STARTUP_SCRIPT.format(arguments=arguments)]
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
            run_script = partial(subprocess.run, command, env=environment, check=True)
            times_ms = measure_min_ms(run_script, 1), measure_min_ms(run_script, 3)
        print(f"| {label} | {times_ms[0] / 1e3:.1f} | {times_ms[1] / 1e3:.2f} |")
