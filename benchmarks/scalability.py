"""Benchmarks of out-of-core and distributed fitting."""

import os
import tempfile
import time

import numpy as np
from threadpoolctl import threadpool_limits

import spectre
from benchmarks import workloads
from benchmarks.timing import measure_min_ms, measure_peak_mb


class CountingStream:
    """An iterable of batches that counts how often it is iterated."""

    def __init__(self, make_iterator):
        self.make_iterator, self.pass_count = make_iterator, 0

    def __iter__(self):
        self.pass_count += 1
        return self.make_iterator()


def benchmark_tall_stream(data_directory):
    """Cross-validate on a 20,000,000 × 200 float32 stream, in batches of 10,000 rows.

    Each batch is copied from 200,000 rows in memory, so I/O does not mask the solver's cost.
    The baseline reads each batch and computes its Gram matrix in float64.
    """
    X, y = workloads.SINGLE_OUTPUT_GENERATORS["tall"]()
    X, y = X.astype(np.float32), y / y.std()

    def build_stream(batch_count):
        starts = np.random.default_rng(0).integers(len(y) - 10_000, size=batch_count)
        row_slices = [slice(start, start + 10_000) for start in starts]
        return CountingStream(lambda: ((X[rows].copy(), y[rows]) for rows in row_slices))

    def run_baseline(stream):
        for X_batch, _ in stream:
            X_float64 = X_batch.astype(np.float64)
            X_float64.T @ X_float64

    peak_mb = measure_peak_mb(lambda: spectre.cross_validate(build_stream(200)))
    baseline_seconds = measure_min_ms(lambda: run_baseline(build_stream(2000)), 1) / 1e3
    stream = build_stream(2000)
    spectre_seconds = measure_min_ms(lambda: spectre.cross_validate(stream), 1) / 1e3
    print(
        f"Spectre takes {stream.pass_count} pass and {spectre_seconds:.1f} s, "
        f"{spectre_seconds / baseline_seconds:.2f}× the baseline's {baseline_seconds:.1f} s.\n"
        f"Peak memory, measured on a tenth of the stream, is {peak_mb:.0f} MB."
    )


def benchmark_wide_stream(data_directory, n_samples=5000, n_features=200_000):
    """Fit a default path on a 5,000 × 200,000 float32 stream with 40 informative features."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_samples, n_features), np.float32)
    signal = X[:, :40] @ rng.standard_normal(40)
    y = (signal + signal.std() / 3 * rng.standard_normal(n_samples)) / signal.std()
    row_slices = [slice(start, start + 100) for start in range(0, n_samples, 100)]
    stream = CountingStream(lambda: ((X[rows], y[rows]) for rows in row_slices))
    paths, start_time = [], time.perf_counter()
    peak_mb = measure_peak_mb(lambda: paths.append(spectre.fit_path(stream)))
    assert paths[0].converged.all()
    seconds, support_size = time.perf_counter() - start_time, len(paths[0][-1].support)
    print(
        f"The path takes {stream.pass_count} passes, {seconds:.0f} s and {peak_mb:,.0f} MB, "
        f"and ends with {support_size:,} nonzero coefficients."
    )


def benchmark_distributed(data_directory):
    """Fit a path on 1,000,000 × 200 float32 data with one and two single-threaded processes."""
    from torch import multiprocessing

    with tempfile.TemporaryDirectory() as temporary_directory:
        multiprocessing.spawn(_run_rank, (os.path.join(temporary_directory, "store"),), 2)


def _run_rank(rank, store_file):
    from torch import distributed

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{store_file}", rank=rank, world_size=2)
    X, y = workloads.SINGLE_OUTPUT_GENERATORS["tall"]()
    X, y = np.tile(X.astype(np.float32), (5, 1)), np.tile(y / y.std(), 5)
    local_rows = slice(rank * len(y) // 2, (rank + 1) * len(y) // 2)

    def fit_distributed_path():
        spectre.fit_path(X[local_rows], y[local_rows], group=distributed.group.WORLD)

    single_ms, distributed_ms = [], []
    with threadpool_limits(1):
        for _ in range(8):
            single_ms.append(measure_min_ms(lambda: spectre.fit_path(X, y), 1) if rank == 0 else 0)
            distributed.barrier()
            distributed_ms.append(measure_min_ms(fit_distributed_path, 1))
    if rank == 0:
        print(
            f"One process takes {min(single_ms):,.0f} ms and two take "
            f"{min(distributed_ms):,.0f} ms, "
            f"a speedup of {min(single_ms) / min(distributed_ms):.2f}×."
        )
    distributed.destroy_process_group()
