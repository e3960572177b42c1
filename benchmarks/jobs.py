"""Standalone benchmarks, each run in a separate process.

The job `name` is the function `benchmark_<name>(data_directory)`, which prints Markdown. Its
docstring is printed first, as the caption.
"""

import inspect
import sys
from importlib import import_module
from pathlib import Path

_JOBS_BY_MODULE = {
    "problem_types": ["many_outputs", "ridge", "large_sparse"],
    "options_and_selection": ["options", "estimators", "stability"],
    "scalability": ["tall_stream", "wide_stream", "distributed"],
    "gradients": ["backward", "cvxpylayers"],
    "command_line": ["small_csv", "large_csv", "wide_csv", "many_levels"],
    "interfaces": ["elastic_linear", "interfaces", "scaling", "startup"],
}
JOB_MODULES = {job: module for module, jobs in _JOBS_BY_MODULE.items() for job in jobs}

if __name__ == "__main__":
    name, data_directory = sys.argv[1:]
    sys.stdout.reconfigure(encoding="utf-8")
    run_job = getattr(import_module(f"benchmarks.{JOB_MODULES[name]}"), f"benchmark_{name}")
    print(inspect.getdoc(run_job), end="\n\n")
    run_job(Path(data_directory))
