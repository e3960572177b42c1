"""Time Spectre and its peers at equal accuracy, run the standalone jobs, and print the results."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import timeit
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import scipy.sparse

from benchmarks import family_adapters, family_workloads, group_workloads, report, workloads
from benchmarks.family_problem import FamilyProblem
from benchmarks.jobs import JOB_MODULES
from benchmarks.problem import FOLD_COUNT, Problem, draw_fold_ids
from benchmarks.runner import BenchmarkRun, PeerResult, select_best_per_peer
from benchmarks.solvers import (
    CACHE_DIRECTORY,
    PEERS,
    REPOSITORY_ROOT,
    RESULTS_FILE,
    WorkerProcess,
    install_solver,
)

TUNING_FILE = REPOSITORY_ROOT / "benchmarks" / "tuning.json"
SINGLE_OUTPUT_TASKS = ["fit", "path", "cv"]
_JOINT_SOLVERS = ["spectre", "sklearn", "glmnet"]
# A peer is not timed if its tuned time exceeds this multiple of the fastest peer's.
_MAX_TIMED_SLOWDOWN = 2.0
# The timeout is at least this multiple of a peer's tuned time, since the host's speed varies.
_TIMEOUT_FACTOR = 5.0
# glmnet's default tolerance, and the feature count below which it defaults to covariance updates.
_GLMNET_TOL, _GLMNET_COVARIANCE_FEATURES = 1e-7, 500
# The time limit of a path at that tolerance, in seconds.
_DEFAULT_GLMNET_TIMEOUT = 15.0


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = [*workloads.SINGLE_OUTPUT_NAMES, *workloads.JOINT_NAMES, *family_workloads.NAMES]
    names += group_workloads.NAMES
    tasks = [*SINGLE_OUTPUT_TASKS, "joint", *JOB_MODULES]
    parser.add_argument(
        "--workloads", nargs="+", choices=names, default=names, help="datasets to compare peers on"
    )
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--l1-ratios", nargs="+", type=float, default=[0.5, 1.0])
    parser.add_argument(
        "--data", type=Path, default=workloads.DATA_DIRECTORY, help="directory of the real datasets"
    )
    parser.add_argument(
        "--resume", action="store_true", help="skip the comparisons that have a stored result"
    )
    parser.add_argument("--retune", action="store_true", help="ignore benchmarks/tuning.json")
    parser.add_argument(
        "--timeout", type=float, default=60, help="time limit of one solver call, in seconds"
    )
    return parser.parse_args()


def read_json(file):
    return json.loads(file.read_text()) if file.exists() else {}


def update_json(file, updates):
    """Merge `updates` into the JSON object in `file`, sorted and with one key per line."""
    items = sorted((read_json(file) | updates).items())
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in items)
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load_or_tune_peers(run, workload, retune) -> list[PeerResult]:
    """Return each peer's best setting and tolerance, from `TUNING_FILE` if it has all peers."""

    def load_tuning(task):
        rows = read_json(TUNING_FILE).get(f"{workload} {task} {run.l1_ratio:g}", [])
        return [result for row in rows if (result := PeerResult(*row)).peer in run.workers]

    results = load_tuning(run.task)
    if retune or {result.peer for result in results} != PEERS.keys() & run.workers.keys():
        results = select_best_per_peer(
            run.tune_cross_validation(load_tuning("path")) if run.task == "cv" else run.tune_peers()
        )
        rows = [
            [result.peer, result.setting, result.tol, float(f"{result.seconds:.3g}"), result.passed]
            for result in results
        ]
        update_json(TUNING_FILE, {f"{workload} {run.task} {run.l1_ratio:g}": rows})
    return results


def time_peers(run, workload, retune) -> list[PeerResult]:
    """Time the fastest tuned peers, and retune once if one fails the accuracy check."""
    tuned_results = load_or_tune_peers(run, workload, retune)
    passed_results = [result for result in tuned_results if result.passed]
    timed_results = []
    for result in passed_results:
        if result.seconds <= _MAX_TIMED_SLOWDOWN * passed_results[0].seconds:
            run.timeout_seconds = max(run.timeout_seconds, _TIMEOUT_FACTOR * result.seconds)
            seconds, passed = run.measure_min_time(result.peer, result.setting, result.tol)
            if not passed and not retune:
                return time_peers(run, workload, retune=True)
            timed_results.append(replace(result, seconds=seconds, passed=passed))
    return select_best_per_peer(timed_results or tuned_results)


def time_default_glmnet(run):
    """Return glmnet's time at its default tolerance, whatever accuracy that gives."""
    if run.task not in ("path", "cv") or "glmnet" not in run.workers:
        return None
    is_narrow = run.problem.X.shape[1] < _GLMNET_COVARIANCE_FEATURES
    setting = f"default {'covariance' if is_narrow else 'naive'}"
    run.timeout_seconds = _DEFAULT_GLMNET_TIMEOUT * (3 if run.task == "cv" else 1)
    seconds, backends = np.inf, ["multiprocessing", ""] if run.task == "cv" else [""]
    for backend in backends:
        # Sequential folds can be faster only if they are too short to amortize a fork.
        if backend == backends[0] or seconds < 0.5:
            time, is_accurate = run.measure_min_time("glmnet", f"{setting} {backend}", _GLMNET_TOL)
            seconds = min(seconds, time)
    return {"seconds": seconds, "passed": seconds < run.timeout_seconds, "is_accurate": is_accurate}


def compare_solvers(run, workload, retune):
    """Return the times of Spectre, the fastest peer and `X.T @ X`, for `RESULTS_FILE`."""
    peer_results = time_peers(run, workload, retune)
    layouts = ["rows"] if isinstance(run.problem, FamilyProblem) else report.LAYOUT_LABELS
    spectre_results = {layout: run.measure_min_time("spectre", layout, 0) for layout in layouts}
    if not all(passed for _, passed in spectre_results.values()):
        raise SystemExit(f"Spectre failed the accuracy check on workload {workload}.")
    X = run.problem.X
    is_dense_and_tall = (
        run.problem.family == "gaussian"
        and not scipy.sparse.issparse(X)
        and X.shape[0] >= X.shape[1]
    )
    gram_seconds = (
        min(timeit.repeat(lambda: X.T @ X, number=1, repeat=3)) if is_dense_and_tall else None
    )
    return {
        "shape": X.shape,
        "spectre": {layout: seconds for layout, (seconds, _) in spectre_results.items()},
        "peer": asdict(peer_results[0]) if peer_results else None,
        "gram": gram_seconds,
        "glmnet_default": time_default_glmnet(run),
    }


def load_problem(workload, data_directory):
    if workload in group_workloads.NAMES:
        return group_workloads.load_problem(workload, data_directory)
    if workload in family_workloads.NAMES:
        return family_workloads.load_problem(workload, data_directory)
    data = workloads.load_workload(workload, data_directory)
    return data and Problem(*data, draw_fold_ids(len(data[1])))


def build_alpha_grid(problem, l1_ratio):
    if isinstance(problem, FamilyProblem):
        return family_workloads.build_alpha_grid(problem, l1_ratio)
    return workloads.build_alpha_grid(problem.X, problem.y, l1_ratio)


def can_solve(solver, problem):
    if solver == "spectre":
        return True
    if isinstance(problem, FamilyProblem):
        return bool(family_adapters.list_settings(solver, problem))
    return solver in _JOINT_SOLVERS if problem.y.ndim > 1 else bool(PEERS[solver].settings)


def run_comparisons(arguments):
    """Compare the solvers on each requested workload, task and `l1_ratio`, and print the tables."""
    installations = {name: install_solver(name) for name in ["spectre", *PEERS]}
    workers = {
        name: WorkerProcess(solver.command) for name, solver in installations.items() if solver
    }
    versions = {name: solver and solver.version for name, solver in installations.items()}
    print(report.format_environment(versions), "\n")
    results = {}
    temporary_directory = Path(tempfile.mkdtemp())
    try:
        for workload in arguments.workloads:
            is_joint = workload in workloads.JOINT_NAMES
            supported_tasks = ["joint"] if is_joint else SINGLE_OUTPUT_TASKS
            tasks = [task for task in arguments.tasks if task in supported_tasks]
            if not tasks:
                continue
            if (problem := load_problem(workload, arguments.data)) is None:
                print(f"Skipped {workload}: its data is not in {arguments.data}.\n")
                continue
            eligible_workers = {name: workers[name] for name in workers if can_solve(name, problem)}
            problem.write_files(directory := temporary_directory / workload)
            path_objectives = {}
            for task in tasks:
                for l1_ratio in arguments.l1_ratios:
                    if workload in group_workloads.NAMES and l1_ratio != 1:
                        continue  # The peers weigh the ridge term differently, or have none.
                    key = f"{workload} {task} {l1_ratio:g}"
                    if arguments.resume and (stored := read_json(RESULTS_FILE).get(key)):
                        results[key] = stored
                        continue
                    print(key, file=sys.stderr)
                    alphas = build_alpha_grid(problem, l1_ratio)
                    if task == "fit":
                        alphas = alphas[[workloads.FIT_ALPHA_INDEX]]
                    timeout_seconds = arguments.timeout * (FOLD_COUNT if task == "cv" else 1)
                    run = BenchmarkRun(
                        problem,
                        directory,
                        task,
                        alphas,
                        l1_ratio,
                        eligible_workers,
                        timeout_seconds,
                        path_objectives.get(l1_ratio) if task == "cv" else None,
                    )
                    if task == "path":
                        path_objectives[l1_ratio] = run.best_objectives
                    results[key] = compare_solvers(run, workload, arguments.retune)
                    update_json(RESULTS_FILE, {key: results[key]})
            shutil.rmtree(directory)
    finally:
        shutil.rmtree(temporary_directory)
        for worker in workers.values():
            worker.kill_process()
    for key, result in results.items():
        print(f"{key}: {report.format_cell(result)}")


def main():
    arguments = parse_arguments()
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    if set(arguments.tasks) - JOB_MODULES.keys():
        run_comparisons(arguments)
    for job in filter(JOB_MODULES.get, arguments.tasks):
        command = [sys.executable, "-m", "benchmarks.jobs", job, arguments.data.resolve()]
        markdown = subprocess.check_output(command, encoding="utf-8", cwd=REPOSITORY_ROOT)
        (CACHE_DIRECTORY / f"{job}.md").write_text(markdown, encoding="utf-8")
        print(f"\n### {job}\n\n{markdown}")


if __name__ == "__main__":
    main()
