"""Compare Spectre on a GPU with float32 FISTA there, with Spectre on the CPU, and with a loader.

Spectre need not be installed. `--device cpu --shrink 20` runs the code without a GPU, and leaves
docs/benchmarks.md unchanged.
"""

import argparse
import itertools
import os
import platform
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import spectre
from benchmarks.gpu_fista import iterate_fista
from benchmarks.page import PAGE_FILE, replace_section
from benchmarks.runner import MAX_SUBOPTIMALITY
from spectre.inputs import tensors

_BLOCK_ROW_COUNT, _LATENT_COUNT, _BATCH_SIZE = 8192, 512, 4096
# A call that takes longer than this is timed once.
_MAX_REPEATED_SECONDS = 5.0
_HEADER = """\
| workload | Spectre (s) | FISTA (s) | speedup | CPU (s) | speedup | loader (s) | ratio |
|---|--:|--:|--:|--:|--:|--:|--:|"""


class Workload(NamedTuple):
    title: str
    shape: tuple[int, int]
    output_count: int = 1
    fold_count: int = 0
    is_multinomial: bool = False
    has_cpu_run: bool = True


WORKLOADS = {
    "tall": Workload("path", (1_000_000, 2000)),
    "square": Workload("path", (10_000, 5000)),
    "wide": Workload("path", (2000, 100_000)),
    "cv": Workload("cross-validation", (50_000, 4096), fold_count=5),
    "outputs": Workload("1,000 outputs", (200_000, 1000), 1000),
    "classes": Workload("100 classes", (200_000, 1024), 100, is_multinomial=True),
    "probe": Workload("1,000 classes", (1_280_000, 2048), 1000, 0, True, has_cpu_run=False),
}


def make_regression(row_count, feature_count, output_count, device):
    """Generate `X` with AR(1) correlation 0.6, and outputs that depend on 100 features each."""
    X = torch.randn(feature_count, row_count, device=device)
    for previous, feature in itertools.pairwise(X):
        feature.mul_(0.8).add_(previous, alpha=0.6)
    coef = torch.randn(feature_count, output_count, device=device)
    signal = X.T @ (coef * (torch.rand_like(coef) < 100 / feature_count))
    y = signal + signal.std(0) / 3 * torch.randn_like(signal)
    return X.T.contiguous(), y / y.std(0)


def make_activations(row_count, feature_count, output_count, device):
    """Generate `relu(A B + noise)`, and a target or class indices that depend on `A`."""
    scales = torch.arange(1, _LATENT_COUNT + 1, device=device).rsqrt()
    A = torch.randn(row_count, _LATENT_COUNT, device=device) * (scales / scales.norm())
    X = A @ torch.randn(_LATENT_COUNT, feature_count, device=device)
    X = X.add_(torch.randn_like(X), alpha=0.3).relu_()
    signal = A @ torch.randn(_LATENT_COUNT, output_count, device=device)
    if output_count == 1:
        y = signal + signal.std() / 3 * torch.randn_like(signal)
        return X, y / y.std()
    classes = (3 * signal - torch.empty_like(signal).exponential_().log_()).argmax(dim=1)
    return X, classes.unique(return_inverse=True)[1]


def measure_seconds(function):
    """Return the minimum time of a call, with its queued kernels, and its result."""
    times = []
    while len(times) < 3 and min(times, default=0) < _MAX_REPEATED_SECONDS:
        start_time, result = time.perf_counter(), function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start_time)
    return min(times), result


def compute_objectives(X, y, alphas, coef):
    """Return the objective at each alpha in float64, for `coef` in the layout of FISTA."""
    coef, loss, is_multinomial = coef[0].double(), 0, not y.is_floating_point()
    weights, x_mean = coef[..., : X.shape[1]], X.mean(0, dtype=torch.float64)
    y = y if is_multinomial else y - y.mean(0, dtype=torch.float64)
    for block, target in zip(X.split(_BLOCK_ROW_COUNT), y.split(_BLOCK_ROW_COUNT), strict=True):
        eta = ((block - x_mean) @ weights.flatten(0, 1).T).unflatten(1, coef.shape[:2])
        if is_multinomial:
            rows = torch.arange(len(block), device=X.device)
            loss -= (eta + coef[..., -1]).log_softmax(dim=2)[rows, :, target].sum(dim=0)
        else:
            loss += (eta - target[:, None]).square().sum(dim=(0, 2)) / 2
    return loss / len(X) + alphas * (weights.abs() / 2 + weights**2 / 4).sum(dim=(1, 2))


def measure_fista(X, y, path, fold_count, timeout):
    """Return FISTA's time to pass the accuracy check, and whether that is only a lower bound."""
    alphas = path.alphas.double()
    limits = (1 + MAX_SUBOPTIMALITY) * alphas.new_tensor([fit.objective for fit in path])
    steps, step_count, seconds = iterate_fista(X, y, alphas, fold_count), 0, 0.0

    def take_steps(iterator, count):
        return next(itertools.islice(iterator, count - 1, None))

    while seconds < timeout:
        count, start_time = step_count // 20 + 1, time.perf_counter()
        coef, step_count = take_steps(steps, count), step_count + count
        coef[0, 0, 0, 0].item()  # Wait for the device.
        seconds += time.perf_counter() - start_time
        if (compute_objectives(X, y, alphas, coef) <= limits).all():
            break
    else:
        return seconds, True
    seconds, _ = measure_seconds(
        lambda: take_steps(iterate_fista(X, y, alphas, fold_count), step_count)
    )
    return seconds, False


def solve_workload(workload, alphas, *data, **options):
    if workload.fold_count:
        return spectre.cross_validate(
            *data, alphas=alphas, folds=workload.fold_count, **options
        ).path
    family = "multinomial" if workload.is_multinomial else "gaussian"
    return spectre.fit_path(*data, alphas=alphas, family=family, **options)


def measure_workload(workload, arguments):
    """Return the table row of `workload`."""
    torch.manual_seed(0)
    shape = [size // arguments.shrink for size in workload.shape]
    make = make_activations if workload.fold_count or workload.is_multinomial else make_regression
    X, y = make(*shape, max(workload.output_count // arguments.shrink, 1), arguments.device)
    alphas = 100 if workload.output_count == 1 else [0.01]
    if workload.is_multinomial:
        max_alpha = solve_workload(workload, 1, X, y).alphas.item()
        alphas = [max_alpha * 0.01 ** (index / 19) for index in range(20)]
    seconds, path = measure_seconds(lambda: solve_workload(workload, alphas, X, y))
    assert path.converged.all()
    cells = [f"{workload.title}, {shape[0]:,} × {shape[1]:,}", f"{seconds:.3f}"] + [""] * 6
    if "fista" in arguments.against:
        timeout = max(arguments.timeout, 2 * seconds)
        other, is_bound = measure_fista(X, y, path, workload.fold_count, timeout)
        cells[2:4] = (
            is_bound * "> " + text for text in (f"{other:.3f}", f"{other / seconds:.1f}×")
        )
    if "cpu" in arguments.against and workload.has_cpu_run:
        data = X.numpy(force=True), y.numpy(force=True)
        other = measure_seconds(lambda: solve_workload(workload, alphas, *data))[0]
        cells[4:6] = f"{other:.3f}", f"{other / seconds:.1f}×"
    if "loader" in arguments.against and workload.has_cpu_run:
        batches = list(zip(X.split(_BATCH_SIZE), y.split(_BATCH_SIZE), strict=True))
        other = measure_seconds(lambda: solve_workload(workload, alphas, batches))[0]
        cells[6:] = f"{other:.3f}", f"{other / seconds:.2f}×"
    return f"| {' | '.join(cells)} |"


def main():
    parser, baselines = argparse.ArgumentParser(description=__doc__), ["fista", "cpu", "loader"]
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divisor of each dimension")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--against", nargs="*", choices=baselines, default=baselines)
    parser.add_argument("--timeout", type=float, default=30.0, help="for FISTA, in seconds")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("CUDA is not available. Set PYTHON to an interpreter whose torch detects a GPU.")
    tensors.FLOAT64_DEVICE_TYPES.add(arguments.device)
    print(_HEADER)
    lines = [_HEADER]
    for name in arguments.workloads:
        lines.append(measure_workload(WORKLOADS[name], arguments))
        print(lines[-1], flush=True)
    if arguments == parser.parse_args([]):
        machine = (
            f"Measured on an {torch.cuda.get_device_name()} with {os.cpu_count()} CPU cores, "
            f"torch {torch.__version__.partition('+')[0]} and Python {platform.python_version()}."
        )
        page, text = PAGE_FILE.read_text(encoding="utf-8"), "\n".join([machine, "", *lines])
        PAGE_FILE.write_text(replace_section(page, "gpu", text), encoding="utf-8")


if __name__ == "__main__":
    main()
