"""The benchmark problems of the group lasso. The features of a group are adjacent."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import family_workloads, workloads
from benchmarks.family_problem import FamilyProblem
from benchmarks.problem import draw_fold_ids

_WITHIN_GROUP_CORRELATION, _INFORMATIVE_GROUP_COUNT = 0.8, 8
# The rows, the features, and the smallest and largest group size.
_SHAPES = {"wide": (500, 20_000, 10, 10), "tall": (20_000, 1_000, 1, 50)}
_SYNTHETIC = {
    f"{family}_{shape}_groups": (family, *_SHAPES[shape])
    for family in ("gaussian", "binomial")
    for shape in _SHAPES
}
_GAUSSIAN_FILES = ["bardet", "birthwt"]
NAMES = [*(f"{name}_groups" for name in (*_GAUSSIAN_FILES, "bikeshare", "flchain")), *_SYNTHETIC]


def make_problem(family, n_samples, n_features, min_size, max_size, seed=0):
    """Generate independent groups of equicorrelated features, of which a few are informative."""
    rng = np.random.default_rng(seed)
    labels = np.arange(n_features).repeat(rng.integers(min_size, max_size + 1, n_features))
    labels = labels[:n_features]
    X = np.sqrt(1 - _WITHIN_GROUP_CORRELATION) * rng.standard_normal((n_samples, n_features))
    factors = rng.standard_normal((n_samples, labels[-1] + 1))
    X += np.sqrt(_WITHIN_GROUP_CORRELATION) * factors[:, labels]
    informative = rng.choice(labels[-1] + 1, _INFORMATIVE_GROUP_COUNT, replace=False)
    signal = X @ (rng.standard_normal(n_features) * np.isin(labels, informative))
    if family == "gaussian":
        y = signal + signal.std() / 3 * rng.standard_normal(n_samples)
        y /= y.std()
    else:
        y = family_workloads.draw_target(family, signal, rng)
    return FamilyProblem(X, y, draw_fold_ids(n_samples), None, family, None, np.bincount(labels))


def load_problem(name: str, data_directory: Path) -> FamilyProblem | None:
    """Return the problem, or None for a real dataset that is not in `data_directory`."""
    if name in _SYNTHETIC:
        return make_problem(*_SYNTHETIC[name])
    name = name.removesuffix("_groups")
    if not (file := data_directory / f"{name}.npz").exists():
        return None
    if name in _GAUSSIAN_FILES:
        X, y = workloads.load_workload(name, data_directory)
        problem = FamilyProblem(X, y, draw_fold_ids(len(y)), None, "gaussian")
    else:
        problem = family_workloads.load_problem(name, data_directory)
    with np.load(file) as data:
        return replace(problem, group_sizes=np.bincount(data["groups"]))
