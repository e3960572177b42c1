"""Benchmarks of the backward pass and of warm starts, and a comparison with cvxpylayers."""

import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

import spectre
from benchmarks import workloads
from benchmarks.solvers import CACHE_DIRECTORY, REPOSITORY_ROOT
from benchmarks.timing import measure_interleaved_ms, measure_min_ms


def make_small_regression():
    X, y = workloads.make_regression(500, 200, 20)
    return X, y / y.std()


def benchmark_backward(data_directory):
    """Time the forward and backward pass of one fit, with gradients with respect to `X`.

    The refits compute no gradients, and follow a 0.1% perturbation of `X`.
    """
    print("| workload | forward (ms) | backward (ms) | cold-start refit (ms) "
          "| warm-start refit (ms) |")  # fmt: skip
    print("|---|--:|--:|--:|--:|")
    datasets = {"500 × 200": make_small_regression()} | {
        name: data
        for name in ("square", "wide", "collinear", "riboflavin")
        if (data := workloads.load_workload(name, data_directory))
    }
    for name, (X, y) in datasets.items():
        alpha = workloads.compute_fit_alpha(X, y)
        X_tensor, pass_seconds = torch.tensor(X, requires_grad=True), []
        for _ in range(15):
            X_tensor.grad, forward_start = None, time.perf_counter()
            loss = spectre.fit(X_tensor, y, alpha).coef.square().sum()
            forward_end = time.perf_counter()
            loss.backward()
            pass_seconds.append((forward_end - forward_start, time.perf_counter() - forward_end))
        X_perturbed = X + 1e-3 * np.random.default_rng(0).standard_normal(X.shape)
        cold_refit = partial(spectre.fit, X_perturbed, y, alpha)
        warm_refit = partial(cold_refit, start=spectre.fit(X, y, alpha))
        refit_ms = measure_interleaved_ms([cold_refit, warm_refit], 2.0)
        cells = (f"{time_ms:.2f}" for time_ms in (*1e3 * np.min(pass_seconds, 0), *refit_ms))
        print(f"| {name} | {' | '.join(cells)} |")


def benchmark_cvxpylayers(data_directory):
    """Compare with cvxpylayers on 500 × 200: one fit and its gradients for `X`, `y` and `alpha`."""
    if not find_spec("cvxpylayers"):
        install_directory = CACHE_DIRECTORY / "cvxpylayers"
        if not install_directory.exists():
            constraints_file = REPOSITORY_ROOT / "constraints.txt"
            command = [sys.executable, "-m", "pip", "install", "-qc", constraints_file]
            command += ["--target", install_directory, "cvxpylayers"]
            subprocess.run(command, stdout=sys.stderr)
        sys.path.append(str(install_directory))
    if not find_spec("cvxpylayers"):
        print("Skipped: cvxpylayers could not be installed.")
        return
    import cvxpy
    from cvxpylayers.torch import CvxpyLayer

    X, y = make_small_regression()
    alpha = workloads.compute_fit_alpha(X, y)
    inputs = [torch.tensor(value, requires_grad=True) for value in (X, y, alpha)]
    X_parameter, y_parameter = cvxpy.Parameter(X.shape), cvxpy.Parameter(len(y))
    alpha_parameter = cvxpy.Parameter(nonneg=True)
    coef, intercept = cvxpy.Variable(X.shape[1]), cvxpy.Variable()
    objective = cvxpy.sum_squares(y_parameter - X_parameter @ coef - intercept) / (2 * len(y))
    objective += alpha_parameter * (cvxpy.norm1(coef) / 2 + cvxpy.sum_squares(coef) / 4)
    parameters = [X_parameter, y_parameter, alpha_parameter]
    layer = CvxpyLayer(cvxpy.Problem(cvxpy.Minimize(objective)), parameters, [coef])

    def compute_spectre_gradients():
        return torch.autograd.grad(spectre.fit(*inputs).coef.square().sum(), inputs)

    def compute_peer_gradients():
        return torch.autograd.grad(layer(*inputs)[0].square().sum(), inputs)

    gradient_pairs = zip(compute_spectre_gradients(), compute_peer_gradients(), strict=True)
    relative_difference = max(
        ((gradient - peer_gradient).norm() / gradient.norm()).item()
        for gradient, peer_gradient in gradient_pairs
    )
    spectre_ms = measure_min_ms(compute_spectre_gradients, 30)
    peer_ms = measure_min_ms(compute_peer_gradients, 3)
    print(
        f"cvxpylayers takes {peer_ms:,.0f} ms and Spectre {spectre_ms:.1f} ms, "
        f"a speedup of {peer_ms / spectre_ms:.0f}×.\n"
        f"The relative difference between the gradients is {relative_difference:.0e}."
    )
