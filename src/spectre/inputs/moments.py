"""`spectre.Moments`. Stored pickles refer to this module's path, so it must not move."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from spectre.inputs.quadratic_models import build_gram_model
from spectre.inputs.rows import InputMetadata, ValidatedRows
from spectre.inputs.tensors import ArraySpec
from spectre.subproblem.gram_model import GramModel
from spectre.subproblem.statistics import SummaryStatistics

_EMPTY_METADATA = InputMetadata(ArraySpec(), is_single_output=True)
_FORMAT_VERSION = 1
# Maps each key of format 1 to a field of `SummaryStatistics`. The keys must never change.
_STORED_STATISTICS = {
    "n_rows": "row_count",
    "count": "sample_count",
    "weight": "total_weight",
    "x_mean": "x_mean",
    "y_mean": "y_mean",
    "x_square": "x_squared_norms",
    "y_square": "y_squared_norms",
    "correlation": "xy_products",
}


class Moments:
    """Sufficient statistics of a least-squares fit: weighted means and centered cross-products.

    Accumulate any number of rows with `update`, then pass the result to `fit` or `fit_path` in
    place of `X` and `y`. Memory use is 8 × n_features² bytes, whatever the number of rows.
    Instances can be pickled, and merged with `+` or `sum`, so they can be built in parallel.

    Examples
    --------
    >>> import spectre
    >>> shards = [spectre.Moments().update([[x]], [2 * x]) for x in (0.0, 1.0, 2.0)]
    >>> spectre.fit(sum(shards), alpha=0).coef.round(9)
    array([2.])
    """

    def __init__(self) -> None:
        self._model: GramModel | None = None
        self._metadata = _EMPTY_METADATA

    def update(self, X: Any, y: Any, weights: Any = None) -> Self:
        """Add rows in place. Invalid input raises an error and leaves the moments unchanged.

        Parameters
        ----------
        X : array-like, sparse matrix, tensor or table of shape (n_rows, n_features)
            The features. A table's columns are matched by name to those of earlier tables.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            The target.
        weights : array-like of shape (n_rows,), optional
            Non-negative row weights. By default, each row has weight 1.

        Returns
        -------
        Moments
            This object, so that calls can be chained.

        Examples
        --------
        >>> Moments().update([[0, 1], [1, 0]], [1, 2]).update([[2, 2]], [5], weights=[3])
        Moments(3 rows, 2 columns, 1 output)
        """
        rows = ValidatedRows.from_arrays(X, y, weights, self._metadata.feature_names)
        if rows.row_weights.any():
            metadata = replace(rows.metadata, array_spec=ArraySpec())
            merged = self + Moments._from_model(build_gram_model(rows), metadata)
            self._model, self._metadata = merged._model, merged._metadata
        return self

    def __add__(self, other: Moments) -> Moments:
        """Merge two sets of moments, and leave both unchanged.

        Parameters
        ----------
        other : Moments
            Moments of the same features and outputs. Named features may be in any order.

        Returns
        -------
        Moments
            The moments of the rows of both operands.
        """
        if not isinstance(other, Moments):
            return NotImplemented
        if self._model is None:
            return Moments._from_model(other._model, other._metadata)
        if other._model is None:
            return Moments._from_model(self._model, self._metadata)
        model, other_model = self._model, other._model
        if model.statistics.xy_products.shape != other_model.statistics.xy_products.shape:
            raise ValueError(
                f"Cannot merge Moments of {model.feature_count} columns and {model.output_count} "
                f"outputs with rows of {other_model.feature_count} columns and "
                f"{other_model.output_count} outputs."
            )
        names, other_names = self._metadata.feature_names, other._metadata.feature_names
        if names and other_names and names != other_names:
            if unmatched := set(names) ^ set(other_names):
                raise ValueError(f"Only one of the two Moments has the column {min(unmatched)!r}.")
            index_by_name = {name: index for index, name in enumerate(other_names)}
            feature_order = np.array([index_by_name[name] for name in names])
            other_model = GramModel.from_model(other_model, feature_order)
        metadata = replace(self._metadata, feature_names=names or other_names)
        return Moments._from_model(model + other_model, metadata)

    def __radd__(self, other: int) -> Moments:
        """Support the built-in `sum`, which starts from 0."""
        return self + Moments() if other == 0 else NotImplemented

    def __repr__(self) -> str:
        if (model := self._model) is None:
            return "Moments(no rows)"
        return (
            f"Moments({model.statistics.row_count:,} rows, {model.feature_count:,} columns, "
            f"{model.output_count} output{'s' if model.output_count > 1 else ''})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return built-in types and arrays, so that a pickle refers to no private class."""
        if self._model is None:
            return {"format": _FORMAT_VERSION}
        statistics = self._model.statistics
        return {
            "format": _FORMAT_VERSION,
            "summary": {key: getattr(statistics, name) for key, name in _STORED_STATISTICS.items()},
            "matrix": self._model.gram_matrix,
            "one_output": self._metadata.is_single_output,
            "names": self._metadata.feature_names,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT_VERSION:
            raise ValueError(
                f"These Moments have format {state['format']}, but this version reads up to "
                f"format {_FORMAT_VERSION}. Upgrade Spectre."
            )
        self._model, self._metadata = None, _EMPTY_METADATA
        if "summary" in state:
            fields = {name: state["summary"][key] for key, name in _STORED_STATISTICS.items()}
            self._model = GramModel(SummaryStatistics(**fields), np.array(state["matrix"]))
            self._metadata = InputMetadata(ArraySpec(), state["one_output"], state["names"])

    @staticmethod
    def _from_model(model: GramModel | None, metadata: InputMetadata) -> Moments:
        moments = Moments()
        moments._model, moments._metadata = model, metadata
        return moments
