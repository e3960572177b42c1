"""Reading of delimited text, spreadsheets and Parquet files into a `Table`."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet
lazy import python_calamine

from spectre.cli.delimited_text import RawTable, encode_csv_rows, read_delimited
from spectre.cli.table import Table
from spectre.results.formatting import escape_unprintable
from spectre.tables.columns import TextColumn, normalize_text
from spectre.tables.dialect import Dialect
from spectre.tables.missing_values import mark_missing

# The reader appends this to a name that repeats another one.
DUPLICATE_SUFFIX = re.compile(r"_\d+$")
PARQUET_SUFFIXES = (".parquet", ".pq")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MAX_LISTED_LINES = 20


def read_table(
    file: Path,
    dialect: Dialect,
    text_columns: Mapping[str, Collection[str]],
    *,
    decode_durations: bool = True,
) -> tuple[Table, Dialect]:
    """Return the table in `file`, and `dialect` with any number format that was inferred.

    The keys of `text_columns` are read as text, and its values are never missing in them. If
    `decode_durations` is false, Parquet durations are returned as the stored integers.
    """
    if not (find_spec("pyarrow") and find_spec("python_calamine")):
        raise ImportError('The command line needs its extra: pip install "spectre-elastic[cli]"')
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}.")
    if not file.stat().st_size:
        raise ValueError(f"{file} is empty.")
    levels_by_name = {_fold_name(name): set[str]() for name in text_columns}
    for name, levels in text_columns.items():
        levels_by_name[_fold_name(name)].update(levels)

    def select_text(header: list[str]) -> list[bool]:
        return [_fold_name(name) in levels_by_name for name in _complete_names(header)]

    raw = _read_file(file, dialect, select_text)
    if raw.dialect != dialect:
        inferred = Dialect(decimal=raw.dialect.decimal, thousands=raw.dialect.thousands)
        warnings.warn(f"The numbers are read with {inferred.format_flags()}", stacklevel=1)
    warn_on_skipped_lines(raw.skipped_lines)
    table, names = Table(), _complete_names(raw.names)
    for index, name in enumerate(names):
        array = raw.columns[index]
        raw.columns[index] = None  # This frees each array once it is converted.
        if pa.types.is_duration(array.type) and not decode_durations:
            array = array.cast(pa.int64())
        if pa.types.is_binary(array.type) and file.suffix.lower() not in PARQUET_SUFFIXES:
            raise _build_encoding_error(file)
        is_text = (folded_name := _fold_name(name)) in levels_by_name
        values = _convert_array(array, is_text)
        table[name] = mark_missing(values, raw.dialect, levels_by_name.get(folded_name, ()))
    pa.default_memory_pool().release_unused()
    return table, raw.dialect


def warn_on_skipped_lines(lines: list[str]) -> None:
    lines = [line for line in lines if line.strip(" \t\r\n,;")]
    for line in lines[:_MAX_LISTED_LINES]:
        text = escape_unprintable(line.strip()[:100])
        warnings.warn(f"Skipped a line that is not a data row: {text}", stacklevel=1)
    if len(lines) > _MAX_LISTED_LINES:
        warnings.warn(f"Skipped {len(lines) - _MAX_LISTED_LINES:,} more such lines.", stacklevel=1)


def _read_file(
    file: Path, dialect: Dialect, select_text: Callable[[list[str]], list[bool]]
) -> RawTable:
    suffix = file.suffix.lower()
    try:
        if suffix in PARQUET_SUFFIXES:
            table = pyarrow.parquet.ParquetFile(file).read()
            return RawTable(table.column_names, table.columns, dialect, [])
        if suffix not in _SPREADSHEET_SUFFIXES:
            return read_delimited(lambda: pa.input_stream(file), dialect, select_text)
        content = _convert_sheet(file, dialect)
        options = replace(dialect, separator=",", quote=None, encoding=None)
        raw = read_delimited(lambda: io.BytesIO(content), options, select_text)
        layout = {key: getattr(dialect, key) for key in ("separator", "quote", "encoding")}
        return raw._replace(dialect=replace(raw.dialect, **layout))
    except (ValueError, LookupError, csv.Error) as error:
        if dialect.encoding and isinstance(error, UnicodeError | LookupError):
            raise ValueError(
                f"Cannot read {file} with --encoding {dialect.encoding}: {error}"
            ) from None
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            raise _build_encoding_error(file) from None
        is_text = suffix not in PARQUET_SUFFIXES + _SPREADSHEET_SUFFIXES
        flags = " See --separator, --quote, --skip and --encoding." * is_text
        raise ValueError(f"Cannot read {file} as a table. {error}{flags}") from None


def _build_encoding_error(file: Path) -> ValueError:
    return ValueError(f"{file} is not UTF-8. Pass its --encoding, such as cp1252 or utf-16.")


def _convert_sheet(file: Path, dialect: Dialect) -> bytes:
    """Return the sheet of `--sheet`, or the first, as comma-separated text."""

    def format_cell(value: Any) -> Any:
        if not isinstance(value, float):
            return value
        return repr(value).removesuffix(".0").replace(".", dialect.decimal or ".")

    try:
        with python_calamine.CalamineWorkbook.from_path(file) as workbook:
            names = workbook.sheet_names
            if (name := dialect.sheet or names[0]) not in names:
                raise ValueError(f"It has no sheet {name!r}. Pass --sheet with one of {names}.")
            rows = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
    except python_calamine.CalamineError as error:
        raise ValueError(f"It is not a spreadsheet: {error}.") from None
    return encode_csv_rows(map(format_cell, row) for row in rows)


def _fold_name(name: str) -> str:
    return normalize_text(name).casefold()


def _complete_names(header: list[str]) -> list[str]:
    """Name the columns whose header is empty, and add a suffix to a name that repeats."""
    names, digit_count = dict[str, None](), len(str(len(header) - 1))
    repeat_counts: dict[str, int] = {}
    for index, field in enumerate(header):
        name = original = normalize_text(field) or f"column{index:0{digit_count}}"
        while name in names:
            repeat_counts[original] = repeat_counts.get(original, 0) + 1
            name = f"{original}_{repeat_counts[original]}"
        names[name] = None
    return list(names)


def _convert_array(chunks: Any, is_text: bool) -> Any:
    """Return an Arrow column as floats, or as a `TextColumn` if `is_text` or it is not numeric."""
    if pa.types.is_dictionary(chunks.type):
        chunks = chunks.cast(chunks.type.value_type)
    array, array_type = chunks.combine_chunks(), chunks.type
    is_float = pa.types.is_floating(array_type)
    if not is_text and (
        is_float or pa.types.is_integer(array_type) or pa.types.is_decimal(array_type)
    ):
        return _convert_numbers(array)
    if getattr(array_type, "unit", None) == "ns":  # Python's types have only microseconds.
        time_types = (
            pa.timestamp("us", getattr(array_type, "tz", None)),
            pa.duration("us"),
            pa.time64("us"),
        )
        array = array.cast(
            next(item for item in time_types if item.id == array_type.id), safe=False
        )
    if pa.types.is_nested(array_type) or pa.types.is_null(array_type):
        return TextColumn(list(map(_format_value, array.to_pylist())), np.arange(len(array)))
    encoded = array.dictionary_encode(null_encoding="encode")
    values = _convert_numbers(encoded.dictionary) if is_float else encoded.dictionary.to_pylist()
    codes = np.from_dlpack(encoded.indices).astype(np.int64)
    return TextColumn(list(map(_format_value, values)), codes)


def _convert_numbers(array: Any) -> Any:
    """Return floats, with NaN for null. `to_numpy` would import pandas, which is slow."""
    # A float32 marker such as -999.9 equals its flag only in float32.
    if array.type not in (pa.float32(), pa.float64(), pa.int64()):
        array = array.cast(pa.float64(), safe=False)
    return np.array(pa.record_batch([array], [""]).to_tensor(null_to_nan=True)).ravel()


def _format_value(value: Any) -> str:
    if not isinstance(value, datetime):
        return "" if value is None else str(value)
    # A model of format 1 stores timestamps as categories, in this form.
    text = f"{value.astimezone(UTC) if value.tzinfo else value:%Y-%m-%d %H:%M:%S.%f}"
    return text.rstrip("0").removesuffix(".") + "+00" * bool(value.tzinfo)
