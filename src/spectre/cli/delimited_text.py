"""Reading of delimited text into an Arrow table."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple

lazy import pyarrow as pa
lazy import pyarrow.compute
lazy import pyarrow.csv

from spectre.cli.layout import (
    NO_SEPARATOR,
    WHITESPACE,
    Layout,
    detect_layout,
    has_number,
    is_note,
    is_prose,
    split_lines,
)
from spectre.tables.dialect import Dialect
from spectre.tables.missing_values import MISSING_WORDS
from spectre.tables.number_parser import infer_number_format

# The layout and the number format are inferred from this many lines, or from those in this many
# characters, but at least from the last number of lines.
_MAX_SAMPLE_LINES, _MAX_SAMPLE_SIZE, _MIN_SAMPLE_LINES = 1000, 2**18, 5
# Each block costs a few microseconds and allocations for each column, so it needs many rows.
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE, _ROWS_PER_BLOCK = 2**22, 2**30, 1000
# Beyond this many columns, a task for each costs more than threads gain.
_MAX_THREADED_WIDTH = 2000
# A column is read as numbers if it has nothing else in this many rows.
_TYPED_ROWS = 3
_NUMBERS = {mark: re.compile(rf" *[-+]?\d*[{mark}]?\d+([eE][-+]?\d+)? *") for mark in ".,"}


class RawTable(NamedTuple):
    """A file's columns, before their names and values are interpreted."""

    names: list[str]
    columns: list[Any]
    """Arrow arrays."""
    dialect: Dialect
    """The options that were passed, and any number format that was inferred."""
    skipped_lines: list[str]


def read_delimited(
    open_stream: Callable[[], IO[bytes]],
    dialect: Dialect,
    select_text: Callable[[list[str]], list[bool]],
) -> RawTable:
    """Read the bytes of `open_stream`. `select_text(header)` marks the columns to keep as text."""

    def open_text() -> IO[str]:
        return io.TextIOWrapper(open_stream(), dialect.encoding or "utf-8")

    with open_text() as text:
        lines = list(islice(text, (dialect.skip or 0) + _MIN_SAMPLE_LINES))
        lines += islice(
            text.readlines(_MAX_SAMPLE_SIZE - min(sum(map(len, lines)), _MAX_SAMPLE_SIZE - 1)),
            _MAX_SAMPLE_LINES,
        )
    if not any(map(str.strip, lines)):
        raise ValueError("It is empty.")
    lines[0] = lines[0].removeprefix("\ufeff")
    layout = detect_layout(lines, dialect)
    dialect = infer_number_format((cell.strip() for row in layout.rows for cell in row), dialect)
    if layout.has_row_names:
        warnings.warn(
            f"The header is one field short, so {layout.rows[0][0]!r} is read as a row name.",
            stacklevel=1,
        )
    notes, options = list(layout.skipped_lines), dialect
    if not layout.rows:
        columns = [pa.chunked_array([pa.nulls(0, pa.string())])] * len(layout.names)
        return RawTable(layout.names, columns, dialect, notes)
    if layout.separator == WHITESPACE:
        with open_text() as text:
            rows = split_lines(
                islice(text, layout.data_start, None), WHITESPACE, dialect.quote_mark
            )
            content = encode_csv_rows(_drop_prose(rows, len(layout.names), notes))
        open_stream, options = (
            partial(io.BytesIO, content),
            replace(dialect, quote=None, encoding=None),
        )
        layout = layout._replace(separator=",", data_start=0)
    types = [
        pa.string()
        if is_text or not all(_is_number(cell, dialect) for cell in cells)
        else pa.float64()
        for is_text, *cells in zip(
            select_text(layout.names), *layout.rows[:_TYPED_ROWS], strict=True
        )
    ]
    block_size = min(max(_MIN_BLOCK_SIZE, _ROWS_PER_BLOCK * max(map(len, lines))), _MAX_BLOCK_SIZE)
    parse_rows = partial(_parse_rows, open_stream, layout, options, block_size)
    try:
        columns, other_lines = parse_rows(types)
    except pa.ArrowInvalid:
        # A later row has text among numbers. Inference takes four times as long.
        columns, other_lines = parse_rows([item if item == pa.string() else None for item in types])
    for name, column in zip(layout.names, columns, strict=True):
        if column.type == pa.string():
            _validate_quotes(name, column, layout)
    return RawTable(layout.names, columns, dialect, notes + other_lines)


def _validate_quotes(name: str, column: Any, layout: Layout) -> None:
    """Raise ValueError if a value contains later rows, because its quote is not closed."""
    for value in column.filter(pyarrow.compute.match_substring(column, "\n")).to_pylist():
        first_line, *lines = value.splitlines()
        rows = [line.split(layout.separator) for line in lines if line.strip()]
        row_count = sum(len(row) == len(layout.names) > 1 and has_number(row) for row in rows)
        if 2 * row_count >= len(rows) > 0:
            raise ValueError(
                f"In the column {name!r}, the quote before {first_line[:100]!r} is not closed. "
                "Close it, or pass --quote= if the file quotes nothing."
            )


def _is_number(cell: str, dialect: Dialect) -> bool:
    return cell in MISSING_WORDS or bool(_NUMBERS[dialect.decimal or "."].fullmatch(cell))


def encode_csv_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    """Return `rows` as comma-separated UTF-8."""
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _drop_prose(rows: Iterable[list[str]], width: int, notes: list[str]) -> Iterable[list[str]]:
    for row in rows:
        if len(row) != width and is_prose(row):
            notes.append(" ".join(row))
        else:
            yield row


def _parse_rows(
    open_stream: Callable[[], IO[bytes]],
    layout: Layout,
    dialect: Dialect,
    block_size: int,
    types: list[Any],
) -> tuple[list[Any], list[str]]:
    """Return the columns of the rows after the header, and the other lines. None infers a type."""
    keys, notes, malformed_lines = list(map(str, range(len(types)))), list[str](), list[str]()

    def skip_line(line: Any) -> str:
        fields = next(split_lines([line.text], layout.separator, dialect.quote_mark), [""])
        (notes if is_note(fields) and "\n" not in line.text else malformed_lines).append(line.text)
        return "error" if malformed_lines else "skip"

    read_options = pyarrow.csv.ReadOptions(
        use_threads=len(types) <= _MAX_THREADED_WIDTH,
        block_size=block_size,
        skip_rows=layout.data_start,
        column_names=keys,
        encoding=dialect.encoding or "utf8",
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=layout.separator,
        quote_char=dialect.quote_mark or False,
        newlines_in_values=True,
        ignore_empty_lines=layout.separator != NO_SEPARATOR,
        invalid_row_handler=skip_line,
    )
    convert_options = pyarrow.csv.ConvertOptions(
        column_types={key: item for key, item in zip(keys, types, strict=True) if item is not None},
        null_values=[*MISSING_WORDS, *(dialect.missing or ())],
        true_values=[],
        false_values=[],
        decimal_point=dialect.decimal or ".",
    )
    try:
        with open_stream() as stream:
            table = pyarrow.csv.read_csv(stream, read_options, parse_options, convert_options)
    except pa.ArrowInvalid:
        if not malformed_lines:
            raise
        raise ValueError(
            f"The line {malformed_lines[0][:100]!r} does not have the header's {len(types)} fields."
        ) from None
    return list(table.columns), notes
