"""Compare Spectre with its peers on random problems that played no part in its tuning."""

import argparse
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import scipy.sparse

from benchmarks import family_workloads
from benchmarks.__main__ import can_solve, update_json
from benchmarks.family_problem import FamilyProblem
from benchmarks.problem import Problem, compute_weighted_variance, draw_fold_ids
from benchmarks.report import LAYOUT_LABELS, format_random_case
from benchmarks.runner import BenchmarkRun, select_best_per_peer
from benchmarks.solvers import PEERS, RANDOM_RESULTS_FILE, WorkerProcess, install_solver
from benchmarks.workloads import FIT_ALPHA_INDEX

_MIN_DIMENSION, _MAX_DIMENSION = 20, 1_000_000
# Limits on the number of stored entries of `X`.
_MAX_DENSE_ENTRIES, _MAX_SPARSE_ENTRIES = 2e7, 2e6
# For the other families, the limits are divided by this, so that a peer finishes in time.
_FAMILY_SIZE_DIVISOR = 10
_PEERS_WITH_WEIGHTS = {"sklearn", "adelie", "glmnet"}
# The cases cycle through these. Their counts are coprime, so 21 cases have every pair.
_FAMILIES = ("gaussian", "binomial", "multinomial", "poisson", "gamma", "tweedie", "cox")
_TASKS = ("fit", "path", "cv")
_CLASS_COUNT = 3


@dataclass(frozen=True)
class RandomCase:
    """The parameters of one random problem. `density` is None for dense `X`."""

    seed: tuple[int, int]
    n_samples: int
    n_features: int
    density: float | None
    correlation_structure: str
    correlation: float
    distribution: str
    layout: str
    is_float32: bool
    is_weighted: bool
    l1_ratio: float
    task: str
    family: str

    @classmethod
    def from_seed(cls, seed, index):
        rng = np.random.default_rng([seed, index])
        family, task = _FAMILIES[index % len(_FAMILIES)], _TASKS[index % len(_TASKS)]
        divisor = 1 if family == "gaussian" else _FAMILY_SIZE_DIVISOR

        def sample_choice(*choices):
            return choices[rng.integers(len(choices))]

        def sample_log_uniform(low, high, size=None):
            return np.exp(rng.uniform(np.log(low), np.log(high), size))

        is_sparse = rng.random() < 0.3
        while True:
            shape = sample_log_uniform(_MIN_DIMENSION, _MAX_DIMENSION, 2).astype(int).tolist()
            n_samples, n_features = shape
            density = float(sample_log_uniform(1e-4, 0.3)) if is_sparse else None
            if is_sparse:
                if max(shape) <= n_samples * n_features * density <= _MAX_SPARSE_ENTRIES / divisor:
                    break
            elif n_samples * n_features <= _MAX_DENSE_ENTRIES / divisor:
                break
        return cls(
            seed=(seed, index),
            n_samples=n_samples,
            n_features=n_features,
            density=density,
            correlation_structure=sample_choice("AR(1)", "block-correlated", "equicorrelated"),
            correlation=sample_choice(0, 0.5, 0.9, 0.99),
            distribution=sample_choice(
                "normal", "duplicated", "binary", "heavy tails", "unequal scales"
            ),
            layout=sample_choice("rows", "columns"),
            is_float32=sample_choice(False, True),
            # Not all peers' adapters pass weights to folds, or to other families.
            is_weighted=sample_choice(False, False, True) and family == "gaussian" and task != "cv",
            l1_ratio=sample_choice(0, 0.01, 0.5, 0.5, 1, 1),
            task=task,
            family=family,
        )

    def __str__(self):
        labels = [
            self.family,
            f"{self.n_samples:,} × {self.n_features:,}",
            self.density and f"density {self.density:.2g}",
            self.correlation and f"{self.correlation_structure} {self.correlation}",
            self.distribution,
            LAYOUT_LABELS[self.layout],
            self.is_float32 and "float32",
            self.is_weighted and "weights",
            f"l1_ratio {self.l1_ratio}",
            self.task,
        ]
        return ", ".join(filter(None, labels))

    def make_problem(self):
        rng = np.random.default_rng([*self.seed, 1])
        n_samples, n_features, is_dense = self.n_samples, self.n_features, self.density is None
        X = self._make_dense_matrix(rng) if is_dense else self._make_sparse_matrix(rng)
        values = X if is_dense else X.data
        if self.distribution == "binary":
            values[...] = values > 0.5 if is_dense else 1
        elif self.distribution == "heavy tails":
            values /= np.sqrt(rng.chisquare(3, values.shape) / 3)
        elif self.distribution == "duplicated":
            X = X[:, rng.integers(n_features // 2, size=n_features)]
        elif self.distribution == "unequal scales":
            X = X @ scipy.sparse.diags(10 ** rng.uniform(-1.5, 1.5, n_features))
        X = X.astype(np.float32).astype(np.float64) if self.is_float32 else X
        support = rng.choice(n_features, min(n_features // 2, rng.integers(5, 100)), replace=False)
        shape = (len(support), _CLASS_COUNT) if self.family == "multinomial" else len(support)
        signal, fold_ids = X[:, support] @ rng.standard_normal(shape), draw_fold_ids(n_samples)
        if self.family != "gaussian":
            y = family_workloads.draw_target(self.family, signal - signal.mean(axis=0), rng)
            return FamilyProblem(X, y, fold_ids, None, self.family)
        y = signal + (signal.std() or 1) / 3 * rng.standard_normal(n_samples)
        weights = rng.exponential(size=n_samples) if self.is_weighted else None
        y_std = np.sqrt(compute_weighted_variance(y, weights))
        return Problem(X, y / y_std, fold_ids, weights)

    def build_alpha_grid(self, problem):
        """Return the grid of a workload of this family. Ridge uses that of the lasso."""
        return family_workloads.build_alpha_grid(problem, self.l1_ratio or 1)

    def _get_block_ids(self):
        block_size = 20 if self.correlation_structure == "block-correlated" else self.n_features
        return np.arange(self.n_features) // block_size

    def _make_dense_matrix(self, rng):
        features, rho = rng.standard_normal((self.n_features, self.n_samples)), self.correlation
        if self.correlation_structure == "AR(1)":
            for index in range(1, self.n_features):
                features[index] = rho * features[index - 1] + np.sqrt(1 - rho**2) * features[index]
            return features.T
        block_ids = self._get_block_ids()
        block_factors = rng.standard_normal((block_ids[-1] + 1, self.n_samples))
        return (np.sqrt(1 - rho) * features + np.sqrt(rho) * block_factors[block_ids]).T

    def _make_sparse_matrix(self, rng):
        """Correlate features by copying entries from the previous feature or a block's first."""
        nnz_per_feature = max(1, round(self.n_samples * self.density))
        rows = rng.integers(self.n_samples, size=(self.n_features, nnz_per_feature))
        values = rng.normal(size=rows.shape)
        is_copied = rng.random(rows.shape) < self.correlation
        features = np.arange(self.n_features)[:, None]
        if self.correlation_structure == "AR(1)":
            source_features = np.maximum.accumulate(features * ~is_copied)
        else:
            source_features = np.where(is_copied, 20 * self._get_block_ids()[:, None], features)
        rows, values = (
            np.take_along_axis(array, source_features, 0).ravel() for array in (rows, values)
        )
        return scipy.sparse.csc_matrix(
            (values, (rows, features.repeat(nnz_per_feature))), (self.n_samples, self.n_features)
        )


def compare_solvers(case, workers, timeout_seconds):
    """Return the times of Spectre and the fastest peer, for `RANDOM_RESULTS_FILE`."""
    problem = case.make_problem()
    excluded = set() if case.l1_ratio else {"celer"}
    if case.is_weighted:
        excluded |= PEERS.keys() - _PEERS_WITH_WEIGHTS
    workers = {
        name: workers[name] for name in workers.keys() - excluded if can_solve(name, problem)
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        problem.write_files(directory := Path(temporary_directory) / "problem")
        alphas, task = case.build_alpha_grid(problem), "fit" if case.task == "fit" else "path"
        alphas = alphas[[FIT_ALPHA_INDEX]] if task == "fit" else alphas
        run = BenchmarkRun(
            problem, directory, task, alphas, case.l1_ratio, workers, timeout_seconds
        )
        run.repeat_budget_seconds, run.io_timeout_seconds = 0.1, 1.0
        peer_results = run.tune_peers()
        run.timeout_seconds = 10 * timeout_seconds
        if case.task == "cv" and any(result.passed for result in peer_results):
            run.task = "cv"
            peer_results = run.tune_cross_validation(peer_results)
        setting = f"{case.layout} float32" if case.is_float32 else case.layout
        spectre_seconds, passed = run.measure_min_time("spectre", setting, 0)
    if not passed:
        raise SystemExit(f"Spectre failed the accuracy check on {case}.")
    return {
        "problem": str(case),
        "spectre": {"rows": spectre_seconds},
        "peer": asdict(select_best_per_peer(peer_results)[0]),
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.random_problems", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--cases", type=int, nargs="+", default=range(42), help="case indices")
    parser.add_argument(
        "--timeout", type=float, default=3, help="time limit of one peer call, in seconds"
    )
    arguments = parser.parse_args()
    installations = {name: install_solver(name) for name in ["spectre", *PEERS]}
    workers = {
        name: WorkerProcess(solver.command) for name, solver in installations.items() if solver
    }
    RANDOM_RESULTS_FILE.unlink(missing_ok=True)
    try:
        for index in arguments.cases:
            case = RandomCase.from_seed(arguments.seed, index)
            result = compare_solvers(case, workers, arguments.timeout)
            update_json(RANDOM_RESULTS_FILE, {f"{index:02} {case.task} {case.l1_ratio:g}": result})
            print(format_random_case(index, result), flush=True)
    finally:
        for worker in workers.values():
            worker.kill_process()


if __name__ == "__main__":
    main()
