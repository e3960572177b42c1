"""Validation and encoding of class labels, survival times, strata and offsets."""

from typing import Any

import numpy as np
from array_api_compat import is_torch_array
from numpy.typing import NDArray

from spectre.families.base import Family
from spectre.inputs.arrays import format_index, to_real_array, validate_finite, validate_length
from spectre.inputs.sparse import is_sparse
from spectre.runtime.memory import check_memory
from spectre.runtime.types import FloatArray, IndexArray
from spectre.tables.frames import is_table, table_to_labels

type Labels = NDArray[Any]

# An error message lists at most this many labels.
_MAX_LISTED_LABELS = 5


def to_labels(name: str, values: Any) -> Labels:
    """Return `values` as an array of numbers, booleans, text or dates, none of them missing."""
    if is_table(values):
        values = table_to_labels(values)
    if is_torch_array(values) or is_sparse(values) or np.ma.is_masked(values):
        values = to_real_array(name, values)
    labels = np.asarray(values)
    if labels.ndim == 0:
        raise TypeError(f"{name} must have one label for each row, not be {type(values).__name__}.")
    if labels.dtype.kind in "OT" or (labels.dtype.kind in "SU" and labels is not values):
        # NumPy converts a whole list to strings if one entry is a string, so inspect the original.
        labels = _convert_objects(name, np.array(values, dtype=object))
    if labels.dtype.kind in "fc":
        validate_finite(name, to_real_array(name, labels))
    if labels.dtype.kind in "mM" and (is_missing := np.isnat(labels)).any():
        raise ValueError(f"{name} has a missing value at {_format_first(name, is_missing)}.")
    return labels


def _convert_objects(name: str, labels: Labels) -> Labels:
    entries = labels.ravel().tolist()
    if all(issubclass(entry_type, str) for entry_type in set(map(type, entries))):
        return labels.astype(str)
    for index, entry in np.ndenumerate(labels):
        # The missing value of pandas compares to itself as neither true nor false.
        if (
            entry is None
            or not isinstance(is_equal := entry == entry, bool | np.bool_)
            or not is_equal
        ):
            raise ValueError(f"{name} has a missing value at {format_index(name, index)}.")
    converted = np.array(entries)
    if converted.dtype.kind == "O" and all(hasattr(entry, "isoformat") for entry in entries):
        converted = converted.astype("datetime64")
    if converted.dtype.kind not in "biufSmM" or converted.size != labels.size:
        type_names = " and ".join(sorted({type(entry).__name__ for entry in entries}))
        raise ValueError(
            f"{name} must hold labels of one type (numbers, booleans, text or dates), but it has "
            f"{type_names}."
        )
    return converted.reshape(labels.shape)


def _format_first(name: str, mask: Any) -> str:
    return format_index(name, np.unravel_index(mask.argmax(), mask.shape))


def format_labels(labels: Labels) -> str:
    listing = ", ".join(map(repr, labels[:_MAX_LISTED_LABELS].tolist()))
    return listing + (", …" if len(labels) > _MAX_LISTED_LABELS else "")


def select_classes(family: Family, distinct_labels: Labels) -> Labels:
    """Return the classes of a target with these sorted labels. Proportions have 0 and 1."""
    is_numeric, count = distinct_labels.dtype.kind in "biuf", len(distinct_labels)
    is_fractional = is_numeric and bool((distinct_labels % 1).any())
    if count < 2 and not (is_fractional and not family.couples_outputs):
        raise ValueError(
            f"y has only one class ({format_labels(distinct_labels)}), but "
            f"family={family.name!r} needs at least two."
        )
    if family.couples_outputs:
        return distinct_labels
    if is_fractional and (count != 2 or family.is_valid_target(distinct_labels).all()):
        return np.arange(2)
    if count > 2:
        raise ValueError(
            f"family='binomial' needs two classes, or proportions between 0 and 1, but y has "
            f"{count:,} ({format_labels(distinct_labels)}). Use family='multinomial' for more "
            "classes. For counts, pass successes / trials as y and the trials as weights."
        )
    return distinct_labels


def find_label_indices(name: str, labels: Labels, known: Labels, is_used: Any = True) -> IndexArray:
    """Return the index of each label in the sorted `known`. Only unused ones may be absent."""
    indices = np.zeros(labels.shape, np.int64)
    is_unknown = np.ones(labels.shape, bool)
    if (
        len({array.dtype.kind if array.dtype.kind in "SUmM" else "" for array in (labels, known)})
        == 1
    ):
        indices = np.minimum(known.searchsorted(labels), len(known) - 1)
        is_unknown = known[indices] != labels
    if (is_unknown := is_unknown & is_used).any():
        raise ValueError(
            f"{_format_first(name, is_unknown)} is {labels[is_unknown][0].item()!r}, which is not "
            f"among the model's {'classes' if name == 'y' else name} ({format_labels(known)})."
        )
    return indices


def encode_classes(
    family: Family, labels: Labels, classes: Labels, is_used: Any, is_compact: bool = False
) -> Any:
    """Return the target (n, k) of `labels`, which are (n,), or (n, k) for binomial outputs.

    With `is_compact`, multinomial indicators are bytes, for an accelerator to convert.
    """
    if family.couples_outputs:
        check_memory(
            (2.0 if is_compact else 64.0) * len(labels) * len(classes),
            f"A multinomial fit of {len(labels):,} rows and {len(classes):,} classes",
            "If y is continuous, use another family; or pass the rows in batches.",
        )
        target = np.zeros((len(labels), len(classes)), np.uint8 if is_compact else np.float64)
        target[np.arange(len(labels)), find_label_indices("y", labels, classes, is_used)] = 1.0
        return target
    is_used = np.reshape(is_used, (-1,) + (1,) * (labels.ndim - 1))
    if labels.dtype.kind == "f" and classes.dtype.kind in "biuf" and classes.tolist() == [0, 1]:
        target = np.where(is_used, labels, 0.0).astype(np.float64)
        validate_target(family, target)
    else:
        target = find_label_indices("y", labels, classes, is_used).astype(np.float64)
    return target.reshape(len(target), -1)


def validate_target(family: Family, target: FloatArray) -> None:
    """Raise ValueError with the index of the first value that `family` does not accept."""
    validate_finite("y", target)
    if (is_invalid := ~family.is_valid_target(target)).any():
        raise ValueError(
            f"y must be {family.target_requirement} for family={family.name!r}, but "
            f"{_format_first('y', is_invalid)} is {target[is_invalid][0]}."
        )


def to_survival_columns(y: Any) -> Any:
    """Convert a structured array to the columns (time, event). Return any other `y` unchanged."""
    if fields := getattr(getattr(y, "dtype", None), "names", None):
        # scikit-survival has a boolean field for the event, and then one for the time.
        y = np.column_stack(
            [y[name] for name in sorted(fields, key=lambda f: y.dtype[f].kind == "b")]
        )
    return y


def to_survival_target(y: Any, strata: Any) -> tuple[FloatArray, FloatArray, Labels | None]:
    """Return the events (n,), the intervals (n, 3) of `Response`, and the strata's labels."""
    values = to_real_array("y", to_survival_columns(y)).astype(np.float64)
    if values.ndim != 2 or values.shape[1] not in (2, 3):
        raise ValueError(
            "For family='cox', y must have the columns (time, event) or (start, stop, event), "
            f"but its shape is {values.shape}."
        )
    validate_finite("y", values)
    events, intervals = values[:, -1].copy(), np.zeros((len(values), 3))
    intervals[:, 0] = values[:, 0] if values.shape[1] == 3 else -np.inf
    intervals[:, 1] = values[:, -2]
    for is_invalid, requirement in (
        ((events != 0) & (events != 1), "The event, in the last column of y, must be 0 or 1"),
        (intervals[:, 0] >= intervals[:, 1], "The start time in y must be less than the stop time"),
        ((intervals[:, 1] < 0) & (values.shape[1] == 2), "The time in y must not be negative"),
    ):
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise ValueError(f"{requirement}, but y[{row}] is {values[row].tolist()}.")
    if strata is None:
        return events, intervals, None
    stratum_labels, intervals[:, 2] = np.unique(to_strata(strata, len(values)), return_inverse=True)
    return events, intervals, stratum_labels


def to_strata(strata: Any, row_count: int) -> Labels:
    labels = to_labels("strata", strata)
    if labels.shape[1:] not in ((), (1,)):
        raise ValueError(f"strata must have shape (n,), not {labels.shape}.")
    validate_length("strata", len(labels), row_count)
    return labels.reshape(-1)


def to_offset(offset: Any, row_count: int) -> FloatArray:
    """Return the finite `offset` as (n, 1) or (n, k)."""
    array = to_real_array("offset", offset).astype(np.float64)
    if array.ndim not in (1, 2):
        raise ValueError(f"offset must have shape (n,) or (n, k), not {array.shape}.")
    validate_length("offset", len(array), row_count)
    validate_finite("offset", array)
    return array if array.ndim == 2 else array[:, None]


def broadcast_offset(offset: FloatArray, output_count: int, family: Family) -> FloatArray:
    """Return the result of `to_offset` as (n, k)."""
    if offset.shape[1] == output_count:
        return offset
    if offset.shape[1] != 1 or family.couples_outputs:
        unit = "class" if family.couples_outputs else "output"
        raise ValueError(
            f"offset must have one column for each {unit} ({output_count}), not {offset.shape[1]}."
        )
    return np.broadcast_to(offset, (len(offset), output_count))
