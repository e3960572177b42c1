"""The predictions that `Fit` and `Path` derive from their linear predictor."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from spectre.inputs import targets
from spectre.inputs.arrays import to_matrix
from spectre.inputs.rows import TargetSpec
from spectre.inputs.tensors import ArraySpec
from spectre.results.formatting import get_feature_labels
from spectre.runtime.types import FloatArray, IndexArray
from spectre.tables.encoding import Encoding
from spectre.tables.frame_encoding import encode_new_table
from spectre.tables.frames import FeatureNames, is_table


class Predictor(ABC):
    """Shapes in the docstrings are those of a `Fit`. A `Path` adds a first axis of alphas."""

    feature_names: FeatureNames | None
    _encoding: Encoding | None
    _target_spec: TargetSpec

    @abstractmethod
    def _find_used_features(self) -> IndexArray:
        """Return the sorted indices of the features on which a prediction depends."""

    def _convert_features(self, X: Any) -> tuple[Any, IndexArray | slice, FeatureNames | None]:
        """Return `X` as a matrix, which for a table has only some features; and which those are."""
        names = self.feature_names
        if names is None or not is_table(X):
            return to_matrix(X), slice(None), names
        X, indices = encode_new_table(X, names, self._encoding, self._find_used_features())
        return to_matrix(X), indices, tuple(get_feature_labels(names, indices))

    @abstractmethod
    def _compute_linear_predictor(self, X: Any, offset: Any) -> tuple[Any, ArraySpec, bool]:
        """Return `η` (..., n, k) in float64, the type of the result, and whether k is dropped."""

    @property
    def family(self) -> str:
        """Name of the family."""
        return self._target_spec.family.name

    @property
    def classes(self) -> Any:
        """Sorted class labels as a NumPy array, or None unless the family is a classifier."""
        classes = self._target_spec.classes
        return None if classes is None else classes.copy()

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """Compute the linear predictor `η = offset + intercept + X @ coef.T`.

        Parameters
        ----------
        X : array, tensor, sparse matrix or table of shape (n_samples, n_features)
            If the model has `feature_names`, a table is encoded as the training data was. Its
            columns are matched by name, and only those with a nonzero coefficient are needed.
        offset : array of shape (n_samples,) or (n_samples, n_outputs), optional
            Required if the model was fitted with an offset.

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_outputs)
            A tensor if `X` is a tensor or the fit carries gradients, else a float64 NumPy array.
        """
        values, array_spec, is_single_output = self._compute_linear_predictor(X, offset)
        return array_spec(values[..., 0] if is_single_output else values)

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the class label, the mean of the target, or for Cox the relative risk `exp(η)`.

        Parameters
        ----------
        X, offset
            As in `decision_function`.

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_outputs)
            Of the type that `decision_function` returns, but text labels are a NumPy array.
        """
        values, array_spec, is_single_output = self._compute_linear_predictor(X, offset)
        family, classes = self._target_spec.family, self._target_spec.classes
        if classes is None:
            with np.errstate(over="ignore"):
                values = family.apply_inverse_link(values)
            return array_spec(values[..., 0] if is_single_output else values)
        values = values.numpy(force=True) if is_torch_array(values) else values
        labels = classes[values.argmax(axis=-1) if family.couples_outputs else 1 * (values > 0)]
        labels = labels[..., 0] if is_single_output else labels
        return array_spec(labels) if labels.dtype.kind in "biuf" else labels

    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the probability of each of `classes`.

        Parameters
        ----------
        X, offset
            As in `decision_function`.

        Returns
        -------
        array of shape (n_samples, n_classes)
            For several binomial outputs, (n_samples, n_outputs, 2).
        """
        values, array_spec, is_single_output = self._compute_linear_predictor(X, offset)
        values = values[..., 0] if is_single_output else values
        return array_spec(self._target_spec.family.compute_probabilities(values))

    def _validate_offset(self, offset: Any, row_count: int, output_count: int) -> FloatArray | None:
        """Return `offset` as (n, k), or None if it is neither given nor required."""
        if offset is None:
            if self._target_spec.has_offset:
                raise ValueError(
                    "This model was fitted with an offset, so it needs one to predict. Pass "
                    "offset, which may be all zeros."
                )
            return None
        offset = targets.to_offset(offset, row_count)
        return targets.broadcast_offset(offset, output_count, self._target_spec.family)
