"""A benchmark problem with feature groups or a non-Gaussian family, and its objective."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import scipy.sparse
from scipy.special import logsumexp, xlogy

from benchmarks.problem import Problem

TWEEDIE_POWER = 1.5


@dataclass(frozen=True)
class FamilyProblem(Problem):
    """`y` holds class indices for classification, and the time and the event for Cox.

    Coefficients are a sparse (n_alphas, n_outputs × (n_features + 1)) matrix, with each output's
    intercept last. Their file has the column-major index of each nonzero, and then the values.
    """

    family: str = "binomial"
    offset: np.ndarray | None = None
    group_sizes: np.ndarray | None = None
    """Those of consecutive features, for the group lasso."""

    @property
    def group_starts(self):
        return np.cumsum([0, *self.group_sizes])

    @cached_property
    def group_labels(self):
        return np.arange(len(self.group_sizes)).repeat(self.group_sizes)

    @property
    def output_count(self):
        return int(self.y.max()) + 1 if self.family == "multinomial" else 1

    @property
    def options(self):
        """The options of `spectre.fit` that describe this problem."""
        options = {"family": self.family, "offset": self.offset, "weights": self.weights}
        if self.family == "cox":
            options["ties"] = "breslow"
        if self.group_sizes is not None:
            options["feature_groups"] = self.group_labels
        return options

    def write_files(self, directory: Path) -> None:
        super().write_files(directory)
        (directory / "family").write_text(self.family + "\n")
        if self.offset is not None:
            self.offset.astype("<f8").tofile(directory / "offset")
        if self.group_sizes is not None:
            self.group_sizes.astype("<i8").tofile(directory / "group_sizes")

    @classmethod
    def from_directory(cls, directory: Path) -> "FamilyProblem":
        offset_file, sizes_file = directory / "offset", directory / "group_sizes"
        return replace(
            super().from_directory(directory),
            family=(directory / "family").read_text().strip(),
            offset=np.fromfile(offset_file, "<f8") if offset_file.exists() else None,
            group_sizes=np.fromfile(sizes_file, "<i8") if sizes_file.exists() else None,
        )

    def select_rows(self, row_indices):
        offset = None if self.offset is None else self.offset[row_indices]
        return replace(super().select_rows(row_indices), offset=offset)

    def thin_features(self, step):
        if self.group_sizes is None:
            return super().thin_features(step)
        is_kept = self.group_labels % step == 0
        return replace(self, X=self.X[:, is_kept], group_sizes=self.group_sizes[::step])

    def write_coef(self, file, coef):
        entries = scipy.sparse.coo_matrix(coef)
        indices = entries.row + entries.col.astype(np.int64) * coef.shape[0]
        np.concatenate([[coef.shape[0]], indices, entries.data]).astype("<f8").tofile(file)

    def read_coef(self, file):
        values = np.fromfile(file, "<f8")
        indices, data = values[1:].reshape(2, -1)
        shape = int(values[0]), self.output_count * (self.X.shape[1] + 1)
        columns, rows = np.divmod(indices.astype(np.int64), shape[0])
        return scipy.sparse.csr_matrix((data, (rows, columns)), shape)

    def reshape_coef(self, coef):
        return coef

    def compute_losses(self, coef):
        """Return half the mean deviance of each row of `coef`."""
        output_count, n_features = self.output_count, self.X.shape[1]
        coef = scipy.sparse.csr_matrix(coef).reshape(-1, n_features + 1).tocsc()
        support = np.flatnonzero(np.diff(coef.indptr)[:-1])
        X = self.X if len(support) == n_features else self.X[:, support]
        eta = (X @ coef[:, support].toarray().T).T + coef[:, -1].toarray()
        eta = eta.reshape(-1, output_count, len(self.y))
        if self.offset is not None:
            eta += self.offset
        return np.array([np.average(self._compute_row_losses(row), 0, self.weights) for row in eta])

    def _compute_row_losses(self, eta):
        y, first = self.y, eta[0]
        if self.family == "gaussian":
            return (y - first) ** 2 / 2
        if self.family == "multinomial":
            return logsumexp(eta, axis=0) - eta[y.astype(int), np.arange(len(y))]
        if self.family == "binomial":
            return np.logaddexp(0, (1 - 2 * y) * first)
        if self.family == "cox":  # Breslow's ties, without weights.
            order = np.argsort(-y[:, 0], kind="stable")
            times, events = -y[order, 0], y[order, 1]
            log_sums = np.logaddexp.accumulate(first[order])[times.searchsorted(times, "right") - 1]
            tie_indices = times.searchsorted(times)
            tie_counts = np.bincount(tie_indices, events)[tie_indices]
            return events * (log_sums - first[order]) - xlogy(events, tie_counts)
        mean, power = np.exp(first), TWEEDIE_POWER
        if self.family == "poisson":
            return xlogy(y, y / mean) - y + mean
        if self.family == "gamma":
            return y / mean - np.log(y / mean) - 1
        constant = y ** (2 - power) / ((1 - power) * (2 - power))
        return y * mean ** (1 - power) / (power - 1) + mean ** (2 - power) / (2 - power) + constant

    def compute_objectives(self, coef, alphas, l1_ratio):
        if self.group_sizes is not None:
            squares = np.add.reduceat(coef[:, :-1].toarray() ** 2, self.group_starts[:-1], axis=1)
            terms = l1_ratio * np.sqrt(squares * self.group_sizes) + (1 - l1_ratio) / 2 * squares
            return self.compute_losses(coef) + alphas * terms.sum(axis=1)
        entries = coef.tocoo()
        is_feature = entries.col % (self.X.shape[1] + 1) < self.X.shape[1]
        terms = l1_ratio * abs(entries.data) + (1 - l1_ratio) / 2 * entries.data**2
        return self.compute_losses(coef) + alphas * np.bincount(
            entries.row, terms * is_feature, len(alphas)
        )
