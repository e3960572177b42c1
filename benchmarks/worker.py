"""The worker process for a Python solver. `glmnet.R` implements the same protocol in R.

Each line of stdin is a request with the tab-separated fields `directory task l1_ratio tol setting`.
The worker reads the problem and its alphas from `directory`, writes the coefficients in the
format of `write_coef` to `directory/coef`, and prints the solve time in seconds.
"""

import os
import sys
import time
import warnings
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import scipy.sparse

from benchmarks import adapters
from benchmarks.family_problem import FamilyProblem
from benchmarks.problem import Problem


@lru_cache(1)
def load_problem(directory: Path, layout: str) -> Problem:
    """Load a problem with `X` in `layout`: "rows" or "columns", optionally with "float32"."""
    problem_class = FamilyProblem if (directory / "family").exists() else Problem
    problem = problem_class.from_directory(directory)
    X = problem.X.astype(np.float32) if "float32" in layout else problem.X
    if "rows" in layout:
        X = X.tocsr() if scipy.sparse.issparse(X) else np.ascontiguousarray(X)
    return replace(problem, X=X)


def handle_request(solver: str, request: str) -> float:
    """Solve `request` and return the time in seconds.

    Spectre's setting is the layout of `X`, and its `tol` is the default if the request has 0.
    """
    directory, task, l1_ratio, tol, setting = request.split("\t")
    problem = load_problem(Path(directory), setting if solver == "spectre" else "")
    alphas = np.fromfile(Path(directory) / "alphas", "<f8")
    start_time = time.perf_counter()
    if solver == "spectre":
        options = {"tol": float(tol)} if float(tol) else {}
        coef = adapters.run_spectre(problem, task, alphas, float(l1_ratio), **options)
    else:
        coef = adapters.run_peer(
            solver, problem, task, alphas, float(l1_ratio), float(tol), setting
        )
    seconds = time.perf_counter() - start_time
    problem.write_coef(Path(directory) / "coef", coef() if callable(coef) else coef)
    return seconds


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    response_stream = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Redirect stdout to stderr, so that library output is not parsed as a response.
    for line in sys.stdin:
        print(handle_request(sys.argv[1], line.rstrip("\n")), file=response_stream)
