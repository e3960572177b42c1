"""The validated rows of a fit, and the properties of the input that results keep."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from spectre.families.base import Family, Response
from spectre.families.gaussian import GAUSSIAN
from spectre.inputs import targets
from spectre.inputs.arrays import (
    to_matrix,
    to_real_array,
    validate_finite,
    validate_length,
    validate_nonzero_weights,
    validate_weights,
)
from spectre.inputs.feature_groups import FeatureGroups
from spectre.inputs.sparse import is_sparse
from spectre.inputs.targets import Labels
from spectre.inputs.tensors import ArraySpec, detach_tensor, is_on_device
from spectre.matrix.device_storage import DenseStorage, SparseStorage, move_to_device
from spectre.runtime.types import FloatArray, IndexArray
from spectre.subproblem.device_rows import DeviceRows
from spectre.tables.encoding import Encoding
from spectre.tables.frames import FeatureNames, get_feature_names, select_columns_by_name


@dataclass(frozen=True, eq=False)
class TargetSpec:
    """What the linear predictor of a fit means."""

    family: Family = GAUSSIAN
    classes: Labels | None = None
    """The sorted labels of a classification family, once they are known."""
    has_offset: bool = False
    strata: Labels | None = None
    """The sorted labels of a Cox model's strata, if it has any."""


GAUSSIAN_TARGET = TargetSpec()


@dataclass(frozen=True)
class InputMetadata:
    """The properties of the input that determine the type, shape and labels of results."""

    array_spec: ArraySpec
    is_single_output: bool
    """Whether `y` was one-dimensional."""
    feature_names: FeatureNames | None = None
    """The feature names, if `X` was a table or they were passed."""
    target_spec: TargetSpec = GAUSSIAN_TARGET
    encoding: Encoding | None = None
    """That of a table whose columns are not simply its features."""
    table_library: str | None = None
    feature_groups: FeatureGroups | None = None

    def restore_output_shape(self, values: FloatArray) -> FloatArray:
        """Return `values` without the output axis (axis 1) if `y` was one-dimensional."""
        return values[:, 0] if self.is_single_output else values


@dataclass(frozen=True)
class ValidatedRows:
    """`X` (n, p), `y` (n, k) and `weights` (n,), of matching lengths.

    `X` and `y` may still contain NaN. Their summary statistics reveal it without an extra pass.
    For a classification family, `y` holds the user's labels until `encode_classes`.
    """

    X: Any
    """As returned by `to_matrix`."""
    y: Any
    """A tensor if the family is Gaussian and `X` is a tensor, otherwise a NumPy array."""
    weights: FloatArray | None
    metadata: InputMetadata
    offset: FloatArray | None = None
    """(n, 1) or (n, k)"""
    intervals: FloatArray | None = None
    """See `Response`."""
    device: str | None = None
    """The accelerator that is to read these rows, wherever they are stored."""

    @classmethod
    def from_arrays(
        cls,
        X: Any,
        y: Any,
        weights: Any,
        feature_names: FeatureNames | None = None,
        family: Family = GAUSSIAN,
        offset: Any = None,
        strata: Any = None,
    ) -> ValidatedRows:
        """Validate and convert the arguments. `feature_names` selects the columns of a table."""
        X = select_columns_by_name(X, feature_names)
        array_spec, feature_names = ArraySpec.from_array(X), get_feature_names(X)
        X, intervals, stratum_labels = to_matrix(X), None, None
        if family.is_quadratic:
            y = move_target_to_device(y, X) if is_on_device(X) else to_real_array("y", y)
        elif family.is_classification:
            y = targets.to_labels("y", y)
        elif family.is_survival:
            y, intervals, stratum_labels = targets.to_survival_target(y, strata)
        else:
            y = to_real_array("y", y).astype(np.float64)
        if y.ndim not in (1, 2) or 0 in y.shape[1:]:
            raise ValueError(f"y must have shape (n,) or (n, k) with k ≥ 1, not {tuple(y.shape)}.")
        if family.couples_outputs and y.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"For family='multinomial', y must have one label for each row, but its shape is "
                f"{y.shape}. Convert indicators to labels with y.argmax(axis=1)."
            )
        if not (family.is_quadratic or family.is_classification):
            targets.validate_target(family, y)
        validate_length("y", len(y), X.shape[0])
        weights = None if weights is None else validate_weights(weights, len(y))
        offset = None if offset is None else targets.to_offset(offset, len(y))
        target_spec = TargetSpec(family, None, offset is not None, stratum_labels)
        metadata = InputMetadata(array_spec, y.ndim == 1, feature_names, target_spec)
        y, device = y[:, None] if y.ndim == 1 else y, str(X.device) if is_on_device(X) else None
        return cls(X, y, weights, metadata, offset, intervals, device)

    @cached_property
    def device_rows(self) -> DeviceRows:
        """The rows on `device`. An array that does not fit there is streamed."""
        assert self.device is not None
        target, offset = move_to_device(self.y, self.device), self.response.offset
        offset = None if offset is None else move_to_device(offset, self.device)
        if offset is not None and self.family.is_quadratic:
            target, offset = target - offset, None
        if is_sparse(self.X):
            return DeviceRows(SparseStorage.from_csc(self.X, self.device), target, offset)
        return DeviceRows(DenseStorage.from_values(self.X, self.device), target, offset)

    @property
    def row_weights(self) -> FloatArray:
        return np.ones(len(self.y)) if self.weights is None else self.weights

    @property
    def family(self) -> Family:
        return self.metadata.target_spec.family

    @property
    def response(self) -> Response:
        offset = self.offset
        if offset is not None:
            offset = targets.broadcast_offset(offset, self.y.shape[1], self.family)
        return Response(self.y, offset, self.intervals)

    def update_metadata(self, **fields: Any) -> ValidatedRows:
        return replace(self, metadata=replace(self.metadata, **fields))

    def find_labels(self) -> Labels:
        """Return the sorted, distinct labels of the rows of positive weight."""
        return np.unique(self.y if self.weights is None else self.y[self.weights > 0])

    def encode_classes(self, classes: Labels | None = None) -> ValidatedRows:
        """Replace labels by the target of `classes`, which default to those of these rows."""
        metadata, family = self.metadata, self.family
        if not family.is_classification:
            return self
        if classes is None:
            self.validate_total_weight()
            classes = targets.select_classes(family, self.find_labels())
        is_vector = metadata.is_single_output or family.couples_outputs
        labels, is_compact = self.y[:, 0] if is_vector else self.y, self.device is not None
        y = targets.encode_classes(family, labels, classes, self.row_weights > 0, is_compact)
        metadata = replace(
            metadata,
            is_single_output=metadata.is_single_output and not family.couples_outputs,
            target_spec=replace(metadata.target_spec, classes=classes),
        )
        return replace(self, y=y, metadata=metadata)

    def get_class_indices(self) -> IndexArray | None:
        """Return what folds are stratified by: the class, or the event. None if neither applies."""
        if self.family.couples_outputs:
            return np.asarray(self.y.argmax(axis=1))
        if self.family.is_classification or self.family.is_survival:
            return np.asarray(self.y[:, 0] > 0.5, np.int64)
        return None

    def select_rows(self, indices: IndexArray) -> ValidatedRows:
        X = self.X[indices].tocsc() if is_sparse(self.X) else self.X[indices]
        y, offset, intervals = Response(self.y, self.offset, self.intervals).select_rows(indices)
        weights = self.row_weights[indices]
        return replace(self, X=X, y=y, weights=weights, offset=offset, intervals=intervals)

    def validate_finite(self) -> None:
        validate_finite("X", self.X, self.metadata.feature_names)
        if self.family.is_quadratic:  # Other targets are validated as they are converted.
            validate_finite("y", self.metadata.restore_output_shape(self.y))

    def validate_total_weight(self) -> None:
        """Raise ValueError unless at least one row has a positive weight."""
        if not len(self.y):
            raise ValueError("X has no rows.")
        if self.weights is not None:
            validate_nonzero_weights(self.weights)


def move_target_to_device(y: Any, X: Any) -> Any:
    """Return `y` as a floating-point tensor on the device of `X`."""
    if not is_on_device(y):
        y = X[:0].double().new_tensor(np.array(to_real_array("y", y), np.float64))
    y = detach_tensor(y).to(X.device)
    return y if y.is_floating_point() else y.double()
