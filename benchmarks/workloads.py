"""Benchmark datasets and their alpha grids."""

from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
# The index in the alpha grid of the alpha used for a single fit.
FIT_ALPHA_INDEX = 60


def make_signal(rng, n_samples, n_features, n_informative, equicorrelation=None, output_shape=()):
    """Generate `X` and a linear function of it, of shape (*output_shape, n_samples).

    The features have AR(1) correlation 0.6, or pairwise correlation `equicorrelation` if given.
    """
    features = rng.standard_normal((n_features, n_samples))
    if equicorrelation is None:
        for index in range(1, n_features):
            features[index] = 0.6 * features[index - 1] + 0.8 * features[index]
    else:
        features *= np.sqrt(1 - equicorrelation)
        features += np.sqrt(equicorrelation) * rng.standard_normal(n_samples)
    coef = rng.standard_normal((*output_shape, n_informative))
    signal = coef @ features[rng.choice(n_features, n_informative, replace=False)]
    return np.ascontiguousarray(features.T), signal


def make_regression(*arguments, **options):
    """Return `X` of `make_signal`, and `y` with noise at a third of the signal's deviation."""
    rng = np.random.default_rng(0)
    X, signal = make_signal(rng, *arguments, **options)
    return X, (signal + signal.std() / 3 * rng.standard_normal(signal.shape)).T


SINGLE_OUTPUT_GENERATORS = {
    "tall": partial(make_regression, 200_000, 200, 30),
    "square": partial(make_regression, 5_000, 2_000, 100),
    "wide": partial(make_regression, 500, 20_000, 40),
    "collinear": partial(make_regression, 2_000, 1_000, 50, equicorrelation=0.9),
}
REAL_DATASET_NAMES = ["riboflavin", "gasoline", "ames", "diamonds", "mice", "movie_reviews"]
SINGLE_OUTPUT_NAMES = [*SINGLE_OUTPUT_GENERATORS, *REAL_DATASET_NAMES, "scaled_reviews"]
# Multi-output workloads, for the "joint" task.
JOINT_GENERATORS = {
    "tall_10": partial(make_regression, 20_000, 200, 30, output_shape=(10,)),
    "wide_10": partial(make_regression, 200, 5_000, 20, output_shape=(10,)),
}
JOINT_NAMES = [*JOINT_GENERATORS, "cookie"]


def read_features(data):
    """Return `X` of an opened data file: as CSR if it is sparse, and otherwise standardized."""
    if "indptr" in data:
        csr_arrays = data["data"].astype(np.float64), data["indices"], data["indptr"]
        return scipy.sparse.csr_matrix(csr_arrays, tuple(data["shape"]))
    X = data["X"].astype(np.float64, order="C")
    X_std = X.std(axis=0)
    return (X - X.mean(axis=0)) / np.where(X_std > 0, X_std, 1.0)


def load_workload(name: str, data_directory: Path):
    """Return `(X, y)`, or None for a real dataset that is not in `data_directory`.

    `y` is scaled to unit variance, and `X` of a dense real dataset is standardized.
    """
    if make_data := (SINGLE_OUTPUT_GENERATORS | JOINT_GENERATORS).get(name):
        X, y = make_data()
    elif name == "scaled_reviews":
        if (reviews := load_workload("movie_reviews", data_directory)) is None:
            return None
        rows = np.random.default_rng(0).permutation(len(reviews[1]))[:4000]
        X, y = reviews[0][rows], reviews[1][rows]
        X_std = np.sqrt(X.power(2).mean(axis=0).A1 - X.mean(axis=0).A1 ** 2)
        X.data /= X_std[X.indices]
    elif (file := data_directory / f"{name}.npz").exists():
        with np.load(file) as data:
            X, y = read_features(data), data["y"].astype(np.float64)
    else:
        return None
    return X, y / y.std(axis=0)


def iter_workloads(data_directory: Path, exclude: str = ""):
    """Yield `(name, (X, y))` for each available single-output workload but `scaled_reviews`."""
    for name in [*SINGLE_OUTPUT_GENERATORS, *REAL_DATASET_NAMES]:
        if name != exclude and (data := load_workload(name, data_directory)) is not None:
            yield name, data


def build_alpha_grid(X, y, l1_ratio):
    """Return 100 log-spaced alphas from `alpha_max` to `1e-3 * alpha_max` (1e-2 if n ≤ p)."""
    n_samples, n_features = X.shape
    Xy = (X.T @ (y - y.mean(axis=0))).reshape(n_features, -1)
    alpha_max = np.linalg.norm(Xy, axis=1).max() / (n_samples * l1_ratio)
    return alpha_max * np.geomspace(1, 1e-3 if n_samples > n_features else 1e-2, 100)


def compute_fit_alpha(X, y):
    """Return the alpha of the "fit" task at `l1_ratio=0.5`."""
    return build_alpha_grid(X, y, 0.5)[FIT_ALPHA_INDEX]
