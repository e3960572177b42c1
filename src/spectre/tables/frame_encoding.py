"""The encoding of pandas, Polars and Arrow tables, for training and for prediction."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
lazy import narwhals

from spectre.runtime.caller_warnings import warn_at_caller
from spectre.runtime.types import FloatArray, IndexArray
from spectre.tables.columns import (
    Column,
    TextColumn,
    build_text_column,
    convert_to_text,
    count_rows,
    get_missing_mask,
    normalize_text,
)
from spectre.tables.dialect import Dialect
from spectre.tables.encoding import Encoding
from spectre.tables.features import CategoricalFeature, Feature, NumericFeature, compute_mean
from spectre.tables.frames import (
    FeatureNames,
    get_feature_names,
    list_dtypes,
    select_columns_by_name,
    table_to_array,
    to_eager_frame,
)
from spectre.tables.missing_values import mark_missing
from spectre.tables.number_parser import is_numeric_column

_DAY, _EPOCH = timedelta(days=1), datetime(1970, 1, 1, tzinfo=UTC)
_DESCRIPTIONS = {
    "numeric": "numbers",
    "boolean": "booleans",
    "text": "text",
    "categorical": "categories",
    "date": "dates",
    "duration": "durations",
}
# Text with more distinct numbers than this was probably meant as numbers.
_MAX_NUMERIC_LEVELS = 20

type TypedColumn = tuple[str, Column]
"""A key of `_DESCRIPTIONS`, and the values."""


def encode_training_table(
    table: Any, weights: FloatArray | None, imputes_mean: bool
) -> tuple[Any, Encoding | None]:
    """Return `X` and its encoding for an eager `table`, or `table` and None if it needs none."""
    frame = to_eager_frame(table)
    dtypes = [frame[:, index].dtype for index in list_dtypes(frame)[1].values()]
    is_numeric = all(dtype.is_numeric() or dtype == narwhals.Boolean for dtype in dtypes)
    if (is_numeric and not imputes_mean) or not all(frame.shape):
        return (table if frame.shape[0] else np.empty(frame.shape)), None
    features, columns = list[Feature](), {}
    for name, (kind, column) in _read_columns(table).items():
        columns[name] = column
        if isinstance(column, TextColumn):
            features.append(CategoricalFeature.from_column(name, column, Dialect()))
            is_many = kind == "text" and len(column.values) > _MAX_NUMERIC_LEVELS
            if is_many and is_numeric_column(column):
                warn_at_caller(
                    f"The column {name!r} holds numbers as text, so each value is a category. "
                    "Convert it to a numeric type, or to a categorical one to confirm that.",
                    UserWarning,
                )
            continue
        mean = None
        if imputes_mean and not np.isinf(column).any():  # The fit reports an infinite value.
            mean = compute_mean(column, weights) or 0.0
        features.append(NumericFeature(name, "numeric" if kind == "boolean" else kind, mean))
    encoding = Encoding.from_features(features)
    return encoding.build_matrix(columns, encoding.dialect, len(frame))[0], encoding


def encode_new_table(
    table: Any, names: FeatureNames, encoding: Encoding | None, used_indices: IndexArray
) -> tuple[Any, IndexArray]:
    """Return at least the features `used_indices` of an eager `table`, and all their indices."""
    row_count = len(frame := to_eager_frame(table))
    if not len(used_indices):
        return np.zeros((row_count, 1)), np.zeros(1, np.int64)
    if encoding is None:
        used_names = tuple(names[index] for index in used_indices.tolist())
        return select_columns_by_name(frame, used_names), used_indices
    encoding, feature_indices = encoding.select_used_columns(used_indices)
    if encoding.target:
        frame = frame.rename({name: normalize_text(str(name)) for name in frame.columns})
    used_names = tuple(feature.column for feature in encoding.features)
    typed_columns = _read_columns(select_columns_by_name(frame, used_names))
    columns = {
        feature.column: _convert_column(feature, *typed_columns[feature.column], encoding)
        for feature in encoding.features
    }
    X, counts = encoding.build_matrix(columns, encoding.dialect, row_count)
    for feature in encoding.features:
        if isinstance(feature, CategoricalFeature) and "" not in feature.levels:
            counts.unseen[feature.column] += counts.missing[feature.column]
    if unseen := +counts.unseen:
        listing = ", ".join(f"{count:,} in {name!r}" for name, count in unseen.items())
        warn_at_caller(
            f"Some values were not in the training data, and match no category: {listing}.",
            UserWarning,
        )
    return X, feature_indices


def _convert_column(feature: Feature, kind: str, column: Column, encoding: Encoding) -> Column:
    """Return the column of `feature` as `Encoding.build_matrix` needs it."""
    is_from_file, is_categorical = bool(encoding.target), isinstance(feature, CategoricalFeature)
    if is_from_file and kind in ("numeric", "text", "categorical"):
        column = mark_missing(column, encoding.dialect)
    if get_missing_mask(column).all():  # A column of nulls may have any type.
        column = np.full(count_rows(column), np.nan)
        return convert_to_text(column) if is_categorical else column
    if isinstance(feature, CategoricalFeature):
        if kind == "boolean":
            values, codes = convert_to_text(column)
            return TextColumn([{"0": "false", "1": "true"}.get(word, "") for word in values], codes)
        if kind not in ("date", "duration"):
            return convert_to_text(column)
    elif feature.kind == ("numeric" if kind == "boolean" else kind):
        return column
    elif is_from_file and (isinstance(column, TextColumn) or kind == "numeric"):
        return feature.parse_values(column, encoding.dialect)
    expected = "categorical" if isinstance(feature, CategoricalFeature) else feature.kind
    raise ValueError(
        f"The column {feature.column!r} holds {_DESCRIPTIONS[kind]}, but the training data had "
        f"{_DESCRIPTIONS[expected]}. Convert it to that type."
    )


def _read_columns(table: Any) -> dict[str, TypedColumn]:
    frame = to_eager_frame(table)
    dtypes, first_index_by_dtype = list_dtypes(frame)
    numeric_dtypes = {
        dtype for dtype, index in first_index_by_dtype.items() if frame[:, index].dtype.is_numeric()
    }
    columns: dict[int, TypedColumn] = {}
    # One conversion for all numeric columns is far faster on a wide table.
    if indices := [index for index, dtype in enumerate(dtypes) if dtype in numeric_dtypes]:
        array = table_to_array("X", frame[:, indices])
        array = array if isinstance(array, np.ndarray) else array.toarray()
        for index, values in zip(indices, np.asfortranarray(array, np.float64).T, strict=True):
            columns[index] = "numeric", values
    names = get_feature_names(frame) or ()
    return {name: columns.get(i) or _read_series(frame[:, i]) for i, name in enumerate(names)}


def _read_series(series: Any) -> TypedColumn:
    """Convert a column that is not numeric, in which the type of the values decides the kind."""
    if series.dtype.is_temporal() and (array := series.to_numpy()).dtype.kind in "mM":
        if array.dtype.kind == "m":
            return "duration", array / np.timedelta64(1, "D")
        return "date", (array - np.datetime64(0, "D")) / np.timedelta64(1, "D")
    is_null = series.is_null().to_numpy()
    entries = series.drop_nulls().to_list()
    try:
        code_by_value = {value: code for code, value in enumerate(dict.fromkeys(entries))}
    except TypeError as error:
        raise ValueError(f"The column {series.name!r} of X cannot be encoded: {error}.") from None
    codes = np.full(len(is_null), len(code_by_value))
    codes[~is_null] = np.fromiter(map(code_by_value.__getitem__, entries), np.int64, len(entries))
    if series.dtype in (narwhals.Categorical, narwhals.Enum):
        kind = "categorical"
    else:
        examples = {_get_value_kind(series.name, value): value for value in code_by_value}
        if len(examples) > 1 and examples.keys() != {"boolean", "numeric"}:
            raise ValueError(
                f"The column {series.name!r} of X mixes types, as in "
                f"{' and '.join(map(repr, examples.values()))}. Convert it to one type."
            )
        kind = max(examples, default="text" if series.dtype == narwhals.String else "numeric")
    if kind in ("text", "categorical"):
        words = [*map(str, code_by_value), *[""] * bool(is_null.any())]
        return kind, build_text_column(words, codes)
    return kind, np.array([*map(_convert_to_number, code_by_value), np.nan])[codes]


def _get_value_kind(name: str, value: Any) -> str:
    match value:
        case str():
            return "text"
        case bool() | np.bool_():
            return "boolean"
        case date():
            return "date"
        case timedelta() | time():
            return "duration"
        case Real() | Decimal():
            return "numeric"
    raise ValueError(
        f"The column {name!r} of X cannot be encoded: it holds the {type(value).__name__} "
        f"{value!r}. Convert it to numbers, text or dates."
    )


def _convert_to_number(value: Any) -> float:
    match value:
        case datetime():
            return (value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH) / _DAY
        case date():
            return (value - _EPOCH.date()) / _DAY
        case time():
            return _convert_to_number(datetime.combine(_EPOCH, value))
        case timedelta():
            return value / _DAY
    return float(value)
