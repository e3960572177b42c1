"""The benchmark problems of the families other than the Gaussian, and their alpha grids."""

from pathlib import Path

import numpy as np

import spectre
from benchmarks.family_problem import FamilyProblem
from benchmarks.problem import draw_fold_ids
from benchmarks.workloads import make_signal, read_features

# The family, and the rows, features and informative features, of each synthetic workload.
_SYNTHETIC = {
    "binomial_tall": ("binomial", 100_000, 100, 30),
    "binomial_wide": ("binomial", 500, 20_000, 20),
    "binomial_square": ("binomial", 3_000, 1_000, 60),
    "cox_wide": ("cox", 500, 20_000, 20),
}
# The family of each real workload, and its file and target if those have other names.
_REAL = {
    **dict.fromkeys(["golub", "spam", "we8there"], ("binomial",)),
    **dict.fromkeys(["srbct", "zip", "news20"], ("multinomial",)),
    **dict.fromkeys(["bikeshare", "car_claims"], ("poisson",)),
    "car_cost": ("tweedie", "car_claims", "claim_cost"),
    "car_severity": ("gamma",),
    **dict.fromkeys(["sorlie", "flchain"], ("cox",)),
}
NAMES = [*list(_SYNTHETIC)[:-1], *_REAL, "cox_wide"]


def draw_target(family, signal, rng):
    """Draw `y` at a linear predictor of standard deviation 3 (classification) or 1.

    For the multinomial family, `signal` has one column for each class.
    """
    eta = signal / (signal.std() or 1)
    if family == "binomial":
        return 1.0 * (rng.logistic(size=len(eta)) < 3 * eta)
    if family == "multinomial":
        return 1.0 * (3 * eta + rng.gumbel(size=eta.shape)).argmax(axis=1)
    if family != "cox":
        mean = np.exp(np.clip(eta, -5, 5))  # Heavy tails would give one row most of the deviance.
        if family == "poisson":
            return 1.0 * rng.poisson(mean)
        if family == "gamma":
            return rng.gamma(2.0, mean / 2)
        return rng.gamma(rng.poisson(2 * np.sqrt(mean)), np.sqrt(mean) / 2)  # Tweedie, power 1.5.
    times, censoring_times = rng.exponential(np.exp(-eta)), rng.exponential(2.0, len(eta))
    return np.column_stack([np.minimum(times, censoring_times), times < censoring_times])


def load_problem(name: str, data_directory: Path) -> FamilyProblem | None:
    """Return the problem, or None for a real dataset that is not in `data_directory`."""
    if name in _SYNTHETIC:
        (family, *shape), rng = _SYNTHETIC[name], np.random.default_rng(0)
        X, signal = make_signal(rng, *shape)
        return FamilyProblem(
            X, draw_target(family, signal, rng), draw_fold_ids(len(X)), None, family
        )
    family, file_name, target_name, *_ = *_REAL[name], name, "y"
    if not (file := data_directory / f"{file_name}.npz").exists():
        return None
    with np.load(file) as data:
        y = (
            np.column_stack([data["time"], data["status"]])
            if family == "cox"
            else data[target_name]
        )
        X, weights, offset = read_features(data), data.get("weights"), data.get("offset")
    return FamilyProblem(X, y.astype(np.float64), draw_fold_ids(len(y)), weights, family, offset)


def build_alpha_grid(problem, l1_ratio):
    """Return the grid of a Gaussian workload, but down to only 0.05 for wide Cox data."""
    (n_samples, n_features), options = problem.X.shape, problem.options
    alpha_max = spectre.fit_path(problem.X, problem.y, 1, l1_ratio=l1_ratio, **options).alphas[0]
    wide_ratio = 0.05 if problem.family == "cox" else 1e-2
    return alpha_max * np.geomspace(1, 1e-3 if n_samples > n_features else wide_ratio, 100)
