"""Tuning and timing of solvers at equal accuracy."""

import heapq
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy.sparse

from benchmarks import family_adapters
from benchmarks.family_problem import FamilyProblem
from benchmarks.problem import Problem
from benchmarks.solvers import PEERS, WorkerProcess

# The accuracy check: `objective / best_known_objective - 1` is at most this at every alpha.
MAX_SUBOPTIMALITY = 1e-6
# Tuning abandons an inaccurate setting once it takes this multiple of the fastest passing time.
_MAX_TUNING_SLOWDOWN = 1.5
# A passing time limits that of every later attempt, so peers that are seldom slow are tuned first.
_TUNED_FIRST = ("adelie", "glmnet", "glum")
# The time limits of a warm-up call, on whose small problem a peer may fail to converge.
_COMPILING_SOLVERS, _COMPILATION_SECONDS, _IMPORT_SECONDS = ("spectre", "skglm"), 300, 15
# The tolerance and the time limit of the reference solution.
_REFERENCE_TOL, _REFERENCE_SECONDS = 1e-8, 300
_MAX_REPEATS = 15
_MIN_LOG_TOL = -17
# glmnet's covariance mode allocates an n_features × n_features matrix.
_MAX_COVARIANCE_FEATURES = 30_000


@dataclass(frozen=True)
class PeerResult:
    """The time of a peer at one setting and tolerance.

    If it has not `passed` the accuracy check, `seconds` is a lower bound on the time needed.
    """

    peer: str
    setting: str
    tol: float
    seconds: float
    passed: bool


class BenchmarkRun:
    """A comparison of solvers on one problem, task and `l1_ratio`."""

    repeat_budget_seconds = 1.0
    """Total time after which repeats stop. The first three runs get three times this budget."""
    io_timeout_seconds = 5.0
    """Time added to the timeout for a worker to read the problem and write its coefficients."""

    def __init__(
        self, problem, directory, task, alphas, l1_ratio, workers, timeout_seconds, objectives=None
    ):
        """`objectives` are the best known ones at `alphas`. By default, Spectre computes them."""
        self.problem: Problem = problem
        self.directory: Path = directory
        self.workers: dict[str, WorkerProcess] = workers
        self.task, self.alphas, self.l1_ratio = task, alphas, l1_ratio
        self.timeout_seconds = timeout_seconds
        self._warmed_up_solvers = set()
        alphas.astype("<f8").tofile(directory / "alphas")
        self.best_objectives = np.full(len(alphas), np.inf) if objectives is None else objectives
        if objectives is None:
            self.task = "path" if task == "cv" else task
            self.run_solver("spectre", "columns", _REFERENCE_TOL, _REFERENCE_SECONDS)
            self.task = task
            if not np.isfinite(self.best_objectives).all():
                raise TimeoutError(f"The reference solution took over {_REFERENCE_SECONDS} s.")

    def run_solver(self, solver, setting, tol, timeout_seconds=None, check_accuracy=True):
        """Return the time of one call and its maximum relative suboptimality (inf if unknown)."""
        worker, timeout_seconds = self.workers[solver], timeout_seconds or self.timeout_seconds
        request = [self.task, self.l1_ratio, tol, setting]
        if not worker.is_running or solver not in self._warmed_up_solvers:
            startup_seconds = (
                _COMPILATION_SECONDS if solver in _COMPILING_SOLVERS else _IMPORT_SECONDS
            )
            worker.send_request([self._write_warmup_problem(), *request], startup_seconds)
            self._warmed_up_solvers.add(solver)
        seconds = worker.send_request(
            [self.directory, *request], timeout_seconds + self.io_timeout_seconds
        )
        if seconds is None or not check_accuracy:
            return seconds or timeout_seconds, np.inf
        coef = self.problem.read_coef(self.directory / "coef")
        if coef.shape[0] != len(self.alphas):
            return seconds, np.inf
        objectives = self.problem.compute_objectives(coef, self.alphas, self.l1_ratio)
        self.best_objectives = np.fmin(self.best_objectives, objectives)
        suboptimality = np.nan_to_num(objectives / self.best_objectives - 1, nan=np.inf)
        return seconds, float(suboptimality.max())

    def measure_min_time(self, solver, setting, tol):
        """Return the minimum time over repeats, and whether the accuracy check passed."""
        seconds, suboptimality = self.run_solver(solver, setting, tol)
        times = [seconds]
        time.sleep(0.2)  # BLAS threads of this process and the previous solver's still busy-wait.
        while len(times) < _MAX_REPEATS and sum(times) < self.repeat_budget_seconds * (
            3 if len(times) < 3 else 1
        ):
            times.append(self.run_solver(solver, setting, tol, check_accuracy=False)[0])
        return min(times), suboptimality <= MAX_SUBOPTIMALITY

    def tune_peers(self) -> list[PeerResult]:
        """Find the loosest passing tolerance of each setting, tightening the fastest one first."""
        queue = [
            (
                0.0 if peer in _TUNED_FIRST else self.timeout_seconds,
                peer,
                setting,
                PEERS[peer].initial_log_tol,
            )
            for peer, setting in self._iter_settings()
        ]
        results, min_seconds = [], self.timeout_seconds
        while queue:
            _, peer, setting, log_tol = heapq.heappop(queue)
            time.sleep(0.1)
            tol = float(f"{10.0**log_tol:.0e}")
            timeout_seconds = min(self.timeout_seconds, 2 * min_seconds)
            try:
                seconds, suboptimality = self.run_solver(peer, setting, tol, timeout_seconds)
            except ChildProcessError:  # The worker has printed its error to stderr.
                continue
            passed = suboptimality <= MAX_SUBOPTIMALITY
            if seconds < 0.3 and (passed or seconds > min_seconds):
                seconds, _ = self.measure_min_time(peer, setting, tol)
            if passed:
                min_seconds = min(min_seconds, seconds)
            elif (
                seconds < min(self.timeout_seconds, _MAX_TUNING_SLOWDOWN * min_seconds)
                and log_tol > _MIN_LOG_TOL
            ):
                # The suboptimality decreases no faster than `tol**2`.
                log_step = 1.0 if suboptimality > 100 * MAX_SUBOPTIMALITY else 0.5
                heapq.heappush(queue, (seconds, peer, setting, log_tol - log_step))
                continue
            results.append(PeerResult(peer, setting, tol, seconds, passed))
        return results

    def tune_cross_validation(self, path_results: list[PeerResult]) -> list[PeerResult]:
        """Time each peer's parallel backends at the setting and tolerance tuned for its path."""
        results, min_seconds = [], min(result.seconds for result in path_results)
        for result in select_best_per_peer(path_results):
            if not result.passed or result.seconds > 3 * min_seconds:
                results.append(replace(result, passed=False))
                continue
            backends = PEERS[result.peer].parallel_backends
            # Sequential folds can be fastest only if a path is too short to amortize pool startup.
            for backend in backends if result.seconds > 2 else ("", *backends):
                setting = f"{result.setting} {backend}".strip()
                seconds, passed = self.measure_min_time(result.peer, setting, result.tol)
                results.append(PeerResult(result.peer, setting, result.tol, seconds, passed))
        return results

    def _iter_settings(self):
        """Yield each `(peer, setting)` that is applicable to the problem."""
        n_samples, n_features = self.problem.X.shape
        is_joint, is_sparse = self.task == "joint", scipy.sparse.issparse(self.problem.X)
        skip_gram = is_joint or is_sparse or n_features > 3 * n_samples + 1000
        skip_covariance = is_joint or n_features > _MAX_COVARIANCE_FEATURES
        for peer in PEERS.keys() & self.workers.keys():
            if isinstance(self.problem, FamilyProblem):
                yield from (
                    (peer, item) for item in family_adapters.list_settings(peer, self.problem)
                )
                continue
            if (peer, self.l1_ratio) == ("sklearn", 0):
                use_svd = self.task != "fit" and not is_sparse
                yield peer, "ridge svd" if use_svd else "ridge auto"
            yield from (
                (peer, setting)
                for setting in PEERS[peer].settings
                if not (skip_gram and "gram" in setting)
                and not (skip_covariance and setting == "covariance")
            )

    def _write_warmup_problem(self) -> Path:
        """Write a small subproblem, used to exclude imports and compilation from the timings."""
        directory = self.directory / "warmup"
        if not directory.exists():
            n_samples, n_features = self.problem.X.shape
            row_count = 200 if self.problem.family == "gaussian" else 2000  # Some of each class.
            problem = self.problem.select_rows(
                np.random.default_rng(0).permutation(n_samples)[:row_count]
            )
            problem.thin_features(max(1, n_features // 300)).write_files(directory)
        alphas = self.alphas[:2] / (10 if len(self.alphas) > 1 else 1)
        alphas.astype("<f8").tofile(directory / "alphas")
        return directory


def select_best_per_peer(results: list[PeerResult]) -> list[PeerResult]:
    """Return each peer's fastest passing result, or else its smallest lower bound.

    Passing results come first, in order of increasing time.
    """
    best_by_peer = {}
    for result in sorted(results, key=lambda result: (not result.passed, result.seconds)):
        best_by_peer.setdefault(result.peer, result)
    return list(best_by_peer.values())
