"""The removal of rows that fit a table's columns but are not data: headers, totals and notes."""

import re

import numpy as np

from spectre.cli.table import Table
from spectre.cli.table_reader import warn_on_skipped_lines
from spectre.runtime.types import BoolArray, FloatArray
from spectre.tables.columns import Column, TextColumn, select_rows
from spectre.tables.dialect import Dialect
from spectre.tables.number_parser import parse_numbers

_TOTAL_LABEL = re.compile(r"(?i)(grand |sub-?)?totals?:?")
# These could also be ordinary values, so the numbers must confirm them.
_SUM_LABEL = re.compile(r"(?i)(total|sum|summe|gesamt|all)\b.{0,20}")
_MEAN_LABEL = re.compile(r"(?i)(mean|average|avg)\W?")
# A spreadsheet rounds the values that it displays, and their total.
_LABELLED_TOLERANCE, _UNLABELLED_TOLERANCE = 5e-3, 1e-4
# With fewer rows above it, a row may equal their sum by chance.
_MIN_UNLABELLED_ROWS = 8


def drop_non_data_rows(table: Table, dialect: Dialect) -> int:
    """Remove repeated headers, and trailing notes, totals and empty rows. Count the empty rows."""
    is_header = _find_repeated_headers(table)
    if is_header.any():
        warn_on_skipped_lines([", ".join(table)] * int(is_header.sum()))
        _keep_rows(table, ~is_header)
    row_count, empty_count, notes = table.row_count, 0, list[str]()
    stop = row_count
    while stop > 1 and len(table) > 1:
        cells = [_format_cell(column, stop - 1) for column in table.values()]
        is_note = " " in cells[0] and not cells[0][0].isdigit() and not any(cells[1:])
        if not any(cells):
            empty_count += 1
        elif is_note or _is_summary_row(table, cells, stop - 1, dialect):
            notes.insert(0, ", ".join(filter(None, cells)))
        else:
            break
        stop -= 1
    warn_on_skipped_lines(notes)
    if stop < row_count:
        _keep_rows(table, slice(stop))
    return empty_count


def _keep_rows(table: Table, rows: BoolArray | slice) -> None:
    for name, column in table.items():
        table[name] = select_rows(column, rows)


def _format_cell(column: Column, row: int) -> str:
    if isinstance(column, TextColumn):
        return column.values[column.codes.item(row)]
    return "" if (value := column.item(row)) != value else f"{value:g}"


def _find_repeated_headers(table: Table) -> BoolArray:
    """Return the rows that equal the header, as where files were concatenated."""
    is_header = np.full(table.row_count, len(table) > 1)
    for name, column in table.items():
        if not isinstance(column, TextColumn) or name not in column.values:
            return np.zeros_like(is_header)
        is_header &= column.codes == column.values.index(name)
    return is_header


def _is_summary_row(table: Table, cells: list[str], row: int, dialect: Dialect) -> bool:
    """Return whether `row` is a labelled total or mean of the rows above it."""
    labels = [
        cell
        for column, cell in zip(table.values(), cells, strict=True)
        if isinstance(column, TextColumn)
        and any(label.fullmatch(cell) for label in (_TOTAL_LABEL, _SUM_LABEL, _MEAN_LABEL))
        and np.count_nonzero(column.codes == column.codes[row]) == 1
    ]
    if any(map(_TOTAL_LABEL.fullmatch, labels)):
        return True
    if not labels and row < _MIN_UNLABELLED_ROWS:
        return False
    is_mean, match_count = any(map(_MEAN_LABEL.fullmatch, labels)), 0
    tolerance = _LABELLED_TOLERANCE if labels else _UNLABELLED_TOLERANCE
    for (name, column), cell in zip(table.items(), cells, strict=True):
        if not cell or cell in labels:
            continue
        try:
            values = parse_numbers(name, select_rows(column, slice(row + 1)), dialect)
        except ValueError:
            return False
        if not _is_summary(values[:-1], values[-1], is_mean, tolerance):
            return False
        match_count += 1
    if not labels and match_count > 1:
        raise ValueError(
            f"Data row {row + 1} is the total of the others in every numeric column. Remove it, "
            "or label it as Total."
        )
    return bool(labels and match_count)


def _is_summary(values: FloatArray, candidate: float, is_mean: bool, tolerance: float) -> bool:
    values = values[~np.isnan(values)]
    if np.count_nonzero(values) < 2:
        return False
    # A row of totals may lie between the data and its means.
    summaries = [values.mean(), values[:-1].mean()] if is_mean else [values.sum()]
    digit_count = len(f"{candidate:.6f}".rstrip("0").partition(".")[2])
    rounding_error = 0.5 * 10.0**-digit_count * is_mean
    return bool(np.isclose(candidate, summaries, tolerance, rounding_error).any())
