"""The solutions along a sequence of alphas."""

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from spectre.inputs.rows import InputMetadata
from spectre.inputs.tensors import ArraySpec
from spectre.results.fit import ConvergenceWarning, Fit
from spectre.results.formatting import (
    compute_relative_gap,
    format_axis_label,
    format_family,
    is_roundoff_gap,
    reduce_groups,
    reduce_outputs,
    select_largest,
)
from spectre.results.plots import plot_path
from spectre.results.prediction import compute_linear_predictor
from spectre.results.predictor import Predictor
from spectre.runtime.caller_warnings import warn_at_caller
from spectre.runtime.memory import check_memory
from spectre.runtime.threads import split_range
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.solution import SolutionBlock, deduplicate_alphas
from spectre.subproblem.statistics import SummaryStatistics

# Coefficients that `predict` densifies at a time. More would save passes over X, but use memory.
_DENSE_CHUNK_SIZE = 2**22
# Further lines would slow the plot, and be too close to zero to see.
_MAX_PLOTTED_FEATURES = 500


class Path(Predictor):
    """A regularization path, as returned by `spectre.fit_path`.

    A path supports `len`, iteration and integer indexing: `path[i]` is the `Fit` at `alphas[i]`.
    Coefficients are stored sparsely. The prediction methods stack the results of all fits along a
    new first axis.

    Attributes
    ----------
    alphas : array of shape (n_alphas,)
        Penalty strengths.
    coef : array of shape (n_alphas, n_features) or (n_alphas, n_outputs, n_features)
        Coefficients.
    intercept : array of shape (n_alphas,) or (n_alphas, n_outputs)
        Intercepts.
    objective, gap, converged : arrays of shape (n_alphas,)
        As in `Fit`, for each alpha.
    l1_ratio, relax, family, classes, feature_names
        As in `Fit`.

    Examples
    --------
    >>> import spectre
    >>> X, y = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0]], [0.0, 2.0, 4.0]
    >>> path = spectre.fit_path(X, y, alphas=[1.0, 0.1], l1_ratio=1)
    >>> path.coef[:, 0].round(2)
    array([0.5 , 1.85])
    >>> path[1].alpha
    0.1
    """

    def __init__(
        self,
        alphas: FloatArray,
        l1_ratio: float,
        relax: float,
        blocks: list[SolutionBlock],
        statistics: SummaryStatistics,
        metadata: InputMetadata,
    ) -> None:
        # `blocks` are indexed by the grid: the distinct `alphas`, in decreasing order.
        self.l1_ratio, self.relax, self.feature_names = l1_ratio, relax, metadata.feature_names
        self._alphas, self._blocks, self._metadata = alphas.copy(), blocks, metadata
        self._target_spec, self._encoding = metadata.target_spec, metadata.encoding
        # `attach_feature_std` corrects it if `statistics` is uncentered, as without an intercept.
        self._feature_std = np.sqrt(statistics.x_squared_norms)
        self._statistics, self._feature_count = statistics, len(statistics.x_mean)
        self._output_count = len(statistics.y_mean)
        self._grid_indices = deduplicate_alphas(alphas)[1]

        shape = self._grid_indices.max() + 1, self._output_count
        self._block_indices = np.empty(shape, int)
        converged, tables = np.empty(shape, bool), np.empty((3, *shape))
        for block_index, block in enumerate(blocks):
            slices = block.index_slices
            self._block_indices[slices], converged[slices] = block_index, block.certified
            tables[:, slices[0], slices[1]] = block.gap, block.objective, block.intercept
        self._gap, self._objective, self._intercept = tables[:, self._grid_indices]
        self._converged = converged[self._grid_indices]

    @property
    def alphas(self) -> Any:
        """Penalty strengths of shape (n_alphas,), in the order requested."""
        return self._metadata.array_spec.copy_array(self._alphas)

    @cached_property
    def coef(self) -> Any:
        """Coefficients of shape (n_alphas, n_features), or (n_alphas, n_outputs, n_features).

        The dense array is built on first access. Use `path[i].coef` if it is too large.
        """
        byte_count = 8 * len(self) * self._output_count * self._feature_count
        check_memory(byte_count, "The dense array path.coef", "Use path[i].coef.")
        coef = self._build_dense_coef(self._grid_indices[:, None])
        return self._metadata.array_spec(self._metadata.restore_output_shape(coef))

    @property
    def intercept(self) -> Any:
        """Intercepts of shape (n_alphas,), or (n_alphas, n_outputs) if `y` was 2-D."""
        return self._metadata.array_spec.copy_array(
            self._metadata.restore_output_shape(self._intercept)
        )

    @property
    def objective(self) -> Any:
        """Objective values of shape (n_alphas,), summed over outputs."""
        return self._metadata.array_spec(self._objective.sum(axis=1))

    @property
    def gap(self) -> Any:
        """Duality gaps of shape (n_alphas,): upper bounds on `objective` minus its minimum."""
        return self._metadata.array_spec(self._gap.sum(axis=1))

    @property
    def converged(self) -> Any:
        """Boolean array of shape (n_alphas,): whether every output reached `tol`."""
        return self._metadata.array_spec(np.asarray(self._converged.all(axis=1)))

    def _find_used_features(self) -> IndexArray:
        used = [block.feature_indices[block.coef.any(axis=(0, 1))] for block in self._blocks]
        return np.unique(np.concatenate(used))

    def _count_selected_features(self) -> IndexArray:
        """Return the number of selected features at each of `alphas`."""
        return np.array([len(fit._find_support()) for fit in self])

    def _compute_linear_predictor(self, X: Any, offset: Any) -> tuple[Any, ArraySpec, bool]:
        matrix, indices, names = self._convert_features(X)
        row_count, output_count = matrix.shape[0], self._output_count
        fit_count, offset = (
            len(self) * output_count,
            self._validate_offset(offset, row_count, output_count),
        )
        check_memory(
            8 * fit_count * row_count, "The result of path.predict", "Use path[i].predict."
        )
        predictions = np.empty((len(self), output_count, row_count))
        chunk_count = fit_count * self._feature_count // _DENSE_CHUNK_SIZE
        for alpha_slice in split_range(len(self), chunk_count):
            coef = self._build_dense_coef(self._grid_indices[alpha_slice, None])
            intercept = self._intercept[alpha_slice].ravel()
            chunk = compute_linear_predictor(
                matrix, coef.reshape(-1, self._feature_count)[:, indices], intercept, names
            )
            predictions[alpha_slice] = chunk.T.reshape(len(coef), output_count, row_count)
        if offset is not None:
            predictions += offset.T
        return (
            predictions.transpose(0, 2, 1),
            ArraySpec.from_array(X),
            self._metadata.is_single_output,
        )

    def plot(self, ax: Any = None, *, top: int = 10, standardize: bool = True) -> Any:
        """Plot up to 500 effects, or their norms over outputs and groups, against alpha.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Axes to draw on. By default, a new figure is created.
        top : int, default=10
            Number of features, or of groups, to label, by decreasing magnitude.
        standardize : bool, default=True
            Whether to plot effects, each a coefficient times the standard deviation of its
            feature, or else coefficients.

        Returns
        -------
        matplotlib.axes.Axes
        """
        features = self._find_used_features()
        alphas = deduplicate_alphas(self._alphas)[0]
        values = np.empty((len(alphas), len(features)))
        for grid_index in range(len(alphas)):
            coef = self._build_dense_coef(np.array([[grid_index]]))[0]
            values[grid_index] = reduce_outputs(coef[:, features])
        if standardize:
            values *= self._feature_std[features]
        groups = self._metadata.feature_groups
        values, labels = reduce_groups(values, features, self.feature_names, groups)
        axis_label = format_axis_label(standardize, self._output_count, groups)
        order = select_largest(np.abs(values).max(axis=0), max(top, _MAX_PLOTTED_FEATURES))
        return plot_path(ax, alphas, values[:, order], [labels[i] for i in order[:top]], axis_label)

    def __len__(self) -> int:
        return len(self._alphas)

    def __getitem__(self, index: int) -> Fit:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is out of range for a path of {len(self)} fits.")
        return self._build_fit(np.full(self._output_count, index), self._alphas.item(index))

    def __iter__(self) -> Iterator[Fit]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        last = self[int(self._alphas.argmin())]
        return f"{self._format_summary()}\n{last._format_largest(' at the smallest alpha')}"

    def _repr_html_(self) -> str:
        last = self[int(self._alphas.argmin())]
        return last._format_html(f"{self._format_summary()}, at the smallest alpha:")

    def _format_summary(self) -> str:
        first, last = self[int(self._alphas.argmax())], self[int(self._alphas.argmin())]
        gaps, objectives = self._gap.sum(axis=1).tolist(), self._objective.sum(axis=1).tolist()
        relative_gaps = [
            compute_relative_gap(gap, objective)
            for gap, objective, converged in zip(gaps, objectives, self._converged, strict=True)
            if not is_roundoff_gap(gap, objective, converged.all())
        ]
        max_gap = f"{max(relative_gaps):.1e}" if relative_gaps else "round-off"
        return (
            f"Path({format_family(self.family)}{len(self)} alphas "
            f"from {first.alpha:.4g} to {last.alpha:.4g}, "
            f"l1_ratio={self.l1_ratio:.4g}, {len(first.support)} to {len(last.support)} of "
            f"{self._feature_count} features selected, max relative gap={max_gap})"
        )

    def _build_fit(self, alpha_indices: IndexArray, alpha: Any) -> Fit:
        """Build the fit that takes output `j` from `alphas[alpha_indices[j]]`."""
        indices = alpha_indices, np.arange(len(alpha_indices))
        outputs = 0 if self._metadata.is_single_output else slice(None)
        grid_index = self._grid_indices.item(alpha_indices[0])
        block = self._blocks[self._block_indices.item(grid_index, 0)]
        return Fit(
            alpha,
            self.l1_ratio,
            self.relax,
            float(self._objective[indices].sum()),
            float(self._gap[indices].sum()),
            bool(self._converged[indices].all()),
            self._build_dense_coef(self._grid_indices[alpha_indices][None])[0][outputs],
            self._intercept[indices][outputs],
            self._metadata.array_spec,
            self.feature_names,
            _encoding=self._encoding,
            _feature_std=self._feature_std,
            _table_library=self._metadata.table_library,
            _feature_groups=self._metadata.feature_groups,
            _target_spec=self._target_spec,
            _baseline=block.baseline and block.baseline[grid_index - block.first_alpha_index],
        )

    def _build_dense_coef(self, grid_indices: IndexArray) -> FloatArray:
        """Return the coefficients (m, k, p) at `grid_indices` (m, k), or (m, 1) for all outputs."""
        if grid_indices.shape[1] < self._output_count:
            grid_indices = grid_indices.repeat(self._output_count, axis=1)
        coef = np.zeros((*grid_indices.shape, self._feature_count))
        block_indices = self._block_indices[grid_indices, np.arange(self._output_count)]
        for block_index in set(block_indices.ravel().tolist()):
            block = self._blocks[block_index]
            rows, block_outputs = (block_indices[:, block.index_slices[1]] == block_index).nonzero()
            outputs = block_outputs + block.first_output_index
            values = block.coef[
                grid_indices[rows, outputs] - block.first_alpha_index, block_outputs
            ]
            coef[rows[:, None], outputs[:, None], block.feature_indices] = values
        return coef


def warn_if_unconverged(paths: Sequence[Path], tol: float) -> None:
    """Warn if any fit did not reach `tol`."""
    unconverged = [
        (path._gap.item(index, output), path._objective.item(index, output), path._alphas[index])
        for path in paths
        if not path._converged.all()
        for index, output in np.argwhere(~path._converged)
    ]
    if unconverged:
        gap, objective, alpha = max(unconverged, key=lambda fit: compute_relative_gap(*fit[:2]))
        warn_at_caller(
            f"{len(unconverged)} fit(s) did not reach tol={tol:g} because of round-off. The worst, "
            f"at alpha={alpha:.4g}, has a relative duality gap of "
            f"{compute_relative_gap(gap, objective):.1e} (gap={gap:.3g}, "
            f"objective={objective:.6g}).",
            ConvergenceWarning,
        )
