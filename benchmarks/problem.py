"""A benchmark problem, stored as raw little-endian float64 files that Python and R can read."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

FOLD_COUNT = 5


def draw_fold_ids(n_samples):
    return np.random.default_rng(0).permutation(n_samples) % FOLD_COUNT


def compute_weighted_variance(values, weights):
    return np.average((values - np.average(values, 0, weights)) ** 2, 0, weights)


@dataclass(frozen=True)
class Problem:
    X: Any
    y: np.ndarray
    fold_ids: np.ndarray
    weights: np.ndarray | None = None

    family = "gaussian"

    @property
    def options(self):
        """The options of `spectre.fit` that describe this problem."""
        return {"weights": self.weights, "joint": self.y.ndim > 1}

    def select_rows(self, row_indices):
        """Return the problem of some rows. Dense `X` is column-major."""
        X = (
            self.X[row_indices]
            if scipy.sparse.issparse(self.X)
            else self.X.T.take(row_indices, axis=1).T
        )
        weights = None if self.weights is None else self.weights[row_indices]
        fold_ids = self.fold_ids[row_indices]
        return replace(self, X=X, y=self.y[row_indices], fold_ids=fold_ids, weights=weights)

    def thin_features(self, step):
        """Return the problem of every `step`-th feature, or group of features."""
        return replace(self, X=self.X[:, ::step])

    def write_coef(self, file, coef):
        coef = coef.toarray() if scipy.sparse.issparse(coef) else coef
        np.ascontiguousarray(coef, "<f8").tofile(file)

    def read_coef(self, file):
        return self.reshape_coef(np.fromfile(file, "<f8"))

    def write_files(self, directory: Path) -> None:
        """Create `directory` and write one file per array."""
        directory.mkdir()
        arrays = {"shape": self.X.shape, "y": self.y.T, "fold_ids": self.fold_ids}
        if scipy.sparse.issparse(self.X):
            X = self.X.tocsc()
            arrays |= {"X": X.data, "indices": X.indices, "indptr": X.indptr}
        else:
            arrays["X"] = self.X.ravel(order="F")
        if self.weights is not None:
            arrays["weights"] = self.weights
        for name, values in arrays.items():
            np.asarray(values, "<f8").tofile(directory / name)

    @classmethod
    def from_directory(cls, directory: Path) -> "Problem":
        """Read a problem with column-major or CSC `X`, the native layout of every peer."""

        def read_array(name, dtype=np.float64):
            return np.fromfile(directory / name, "<f8").astype(dtype, copy=False)

        shape = tuple(read_array("shape", int))
        if (directory / "indptr").exists():
            index_arrays = read_array("indices", np.int32), read_array("indptr", np.int32)
            X = scipy.sparse.csc_matrix((read_array("X"), *index_arrays), shape)
        else:
            X = read_array("X").reshape(shape, order="F")
        y = read_array("y").reshape(-1, shape[0]).T.squeeze()
        weights = read_array("weights") if (directory / "weights").exists() else None
        return cls(X, y, read_array("fold_ids", int), weights)

    def compute_objectives(self, coef, alphas, l1_ratio):
        """Return the objective at each alpha, with the joint penalty and the optimal intercept.

        `coef` has shape (n_alphas, n_outputs, n_features).
        """
        X, support_mask = self.X, coef.any(axis=(0, 1))
        if support_mask.mean() <= 0.5:
            X, coef = X[:, support_mask], coef[..., support_mask]
        n_samples, (n_alphas, n_outputs, n_features) = len(self.y), coef.shape
        y = self.y.reshape(n_samples, 1, n_outputs)
        flat_coef = coef.reshape(n_alphas * n_outputs, n_features)
        residuals = (X @ flat_coef.T).reshape(n_samples, n_alphas, n_outputs) - y
        coef_norms = np.linalg.norm(coef, axis=1)
        penalty = (l1_ratio * coef_norms + (1 - l1_ratio) / 2 * coef_norms**2).sum(axis=1)
        return compute_weighted_variance(residuals, self.weights).sum(axis=1) / 2 + alphas * penalty

    def reshape_coef(self, coef):
        """Reshape C-ordered `coef` to (n_alphas, n_outputs, n_features)."""
        return coef.reshape(-1, self.y.size // len(self.y), self.X.shape[1])
