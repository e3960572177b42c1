"""Column names and values of tables: narwhals frames, eager or lazy, and Arrow streams."""

import re
from importlib.util import find_spec
from typing import Any

import numpy as np
lazy import narwhals
lazy from narwhals.dependencies import is_into_dataframe, is_into_lazyframe, is_narwhals_dataframe

type FeatureNames = tuple[str, ...]

PANDAS_INDEX_NAME = re.compile(r"__index_level_\d+__")
# An error message lists at most this many missing columns.
_MAX_LISTED_NAMES = 5


def is_table(values: Any) -> bool:
    value_type = type(values)
    if value_type is np.ndarray:
        return False
    if hasattr(value_type, "__arrow_c_stream__"):
        # A series or chunked array exports a stream too, but of one unnamed column.
        return hasattr(value_type, "columns") or not hasattr(value_type, "__array__")
    # The attribute test keeps other input from importing narwhals.
    return hasattr(value_type, "columns") and (
        is_into_dataframe(values) or is_into_lazyframe(values)
    )


def collect_table(values: Any) -> Any:
    """Return a table as a native eager frame, and any other `values` unchanged.

    This evaluates a lazy frame and consumes a stream, so use the result from then on.
    """
    if not is_table(values) or (is_into_dataframe(values) and not is_narwhals_dataframe(values)):
        return values
    return to_eager_frame(values).to_native()


def to_eager_frame(table: Any) -> Any:
    """Wrap `table` in narwhals. That checks all column names, so callers pass the result on."""
    if is_into_dataframe(table):
        return narwhals.from_native(table, eager_only=True)
    if is_into_lazyframe(table):
        return narwhals.from_native(table).collect()
    return narwhals.from_arrow(table, backend="pyarrow")


def drop_pandas_index(frame: Any) -> Any:
    """Remove the columns in which Arrow and Parquet store an unnamed pandas index."""
    if frame.implementation.is_pandas():
        return frame
    names = [name for name in frame.columns if "__" in name and PANDAS_INDEX_NAME.fullmatch(name)]
    return frame.drop(names) if names else frame


def get_feature_names(values: Any) -> FeatureNames | None:
    return tuple(map(str, to_eager_frame(values).columns)) if is_table(values) else None


def select_columns_by_name(values: Any, names: FeatureNames | None) -> Any:
    """Return the columns `names` of a table, in that order, and any other `values` unchanged."""
    if is_table(values) and not is_narwhals_dataframe(values):
        values = collect_table(values)
    if names is None:
        return values
    table_names = get_feature_names(values)
    if table_names is None or table_names == names:
        return values
    index_by_name = {name: index for index, name in enumerate(table_names)}
    if missing_names := [name for name in names if name not in index_by_name]:
        listing = ", ".join(map(repr, missing_names[:_MAX_LISTED_NAMES]))
        if len(missing_names) > _MAX_LISTED_NAMES:
            listing += f" and {len(missing_names) - _MAX_LISTED_NAMES} more"
        raise ValueError(
            f"X lacks the column{'s' if len(missing_names) > 1 else ''} {listing}. "
            "A table is matched by name; to match by position, pass an array."
        )
    return to_eager_frame(values)[:, [index_by_name[name] for name in names]].to_native()


def list_dtypes(frame: Any) -> tuple[list[Any], dict[Any, int]]:
    """Return the native dtype of each column of a narwhals frame, and the first column of each.

    narwhals takes microseconds to translate a dtype, so callers check only one column of each.
    """
    table = frame.to_native()
    dtypes = list(table.dtypes if hasattr(type(table), "dtypes") else table.schema.types)
    # Polars compares dtypes in Python, so test a uniform table by their classes.
    is_uniform = frame.implementation.is_polars() and len(set(map(type, dtypes))) == 1
    if is_uniform and (dtypes[0].is_float() or dtypes[0].is_integer()):
        return dtypes, {dtypes[0]: 0}
    first_index_by_dtype: dict[Any, int] = {}
    for index, dtype in enumerate(dtypes):
        first_index_by_dtype.setdefault(dtype, index)
    return dtypes, first_index_by_dtype


def table_to_array(name: str, table: Any) -> Any:
    """Return the values of a table, without a copy if it stores one array. Nulls become NaN."""
    frame = to_eager_frame(table)
    first_index_by_dtype = list_dtypes(frame)[1]
    # Only the sparse dtypes of pandas have a fill value.
    if first_index_by_dtype and all(
        getattr(dtype, "fill_value", None) == 0 for dtype in first_index_by_dtype
    ):
        return frame.to_native().sparse.to_coo()
    for index in first_index_by_dtype.values():
        _validate_column_dtype(name, frame[:, index])
    if not all(frame.shape):
        return np.empty(frame.shape)
    if len(first_index_by_dtype) == 1 and (array := frame.to_numpy()).dtype.kind in "biuf":
        return array
    array = np.empty(frame.shape, order="F")
    for index, column in enumerate(frame.iter_columns()):
        try:
            array[:, index] = _column_to_array(column)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must hold numbers, but its column {column.name!r} does not: {error}. "
                "Drop that column, or encode it as numbers."
            ) from None
    return array


def table_to_labels(table: Any) -> Any:
    """Return the values of a table in their own type, which may be text."""
    return to_eager_frame(table).to_numpy()


def _validate_column_dtype(name: str, column: Any) -> None:
    dtype = column.dtype
    # `_column_to_array` checks the values of these types.
    other_types = (
        narwhals.Boolean,
        narwhals.Object,
        narwhals.Unknown,
        narwhals.Categorical,
        narwhals.Enum,
    )
    if dtype.is_numeric() or any(dtype == other_type for other_type in other_types):
        return
    description = "text" if dtype == narwhals.String else f"values of type {dtype}"
    raise ValueError(
        f"{name} must hold numbers, but its column {column.name!r} holds {description}. Convert "
        "it to numbers. Other types are encoded only in training, when a fitting function gets X "
        "as one table in one process."
    )


def _column_to_array(column: Any) -> Any:
    values = column.to_numpy()
    if values.dtype.kind in "biuf":
        return values
    values = np.where(column.is_null().to_numpy(), np.nan, values)
    for value in values:
        if isinstance(value, str | bytes):
            raise ValueError(f"it contains the text {value!r}")
    if values.dtype.kind == "c":
        raise ValueError("it is complex")
    return values.astype(np.float64)


def build_table(columns: dict[str, Any], library: str | None) -> Any:
    """Return a table of NumPy `columns` in `library`, or else in pandas. Objects are text."""
    backend: Any = library if library and find_spec(library) else "pandas"
    if not find_spec(backend):
        raise ImportError("to_frame() needs pandas, unless X was a Polars or Arrow table.")
    columns = {
        name: values.astype(str) if values.dtype == object else values
        for name, values in columns.items()
    }
    return narwhals.from_dict(columns, backend=backend).to_native()
