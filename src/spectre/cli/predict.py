"""The `spectre predict` command."""

import csv
import io
import re
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from spectre.cli.output import CommandOutput
from spectre.cli.report import format_counts
from spectre.cli.summary_rows import drop_non_data_rows
from spectre.cli.table import ColumnErrors, Table
from spectre.cli.table_reader import DUPLICATE_SUFFIX, PARQUET_SUFFIXES, read_table
from spectre.results.fit import Fit, load
from spectre.results.formatting import escape_unprintable
from spectre.runtime.types import FloatArray
from spectre.tables.columns import TextColumn, normalize_text
from spectre.tables.dialect import Dialect
from spectre.tables.encoding import Encoding
from spectre.tables.features import CategoricalFeature, NumericFeature
from spectre.tables.number_parser import parse_numbers


def run_predict(arguments: Namespace, overrides: Dialect) -> CommandOutput:
    """Predict the rows of the table, read with the model's saved options and `overrides`."""
    fit = load(arguments.model)
    full_encoding = _load_encoding(fit)
    encoding, feature_indices = full_encoding.select_used_columns(fit._find_support())
    dialect = encoding.dialect.apply_overrides(overrides)
    text_columns: dict[str, list[str]] = {name: [] for name in encoding.identifiers} | {
        feature.column: feature.levels
        for feature in encoding.features
        if isinstance(feature, CategoricalFeature)
    }
    if encoding.is_format_1:
        text_columns |= {DUPLICATE_SUFFIX.sub("", name): [] for name in text_columns} | text_columns
    column_errors, name_by_column = ColumnErrors(), {}
    try:
        table, file_dialect = read_table(
            arguments.table, dialect, text_columns, decode_durations=not encoding.is_format_1
        )
    except ValueError as error:
        raise _add_saved_options(error, dialect, overrides) from None
    is_parquet = arguments.table.suffix.lower() in PARQUET_SUFFIXES
    if not is_parquet and (empty_count := drop_non_data_rows(table, file_dialect)):
        print(f"Dropped trailing empty rows: {empty_count:,}", file=sys.stderr)
    feature_table, row_count = Table(), table.row_count
    for feature in encoding.features:
        with column_errors.collect_error(feature.column):
            try:
                name = name_by_column[feature.column] = _find_column(
                    table, feature.column, full_encoding
                )
            except ValueError as error:
                raise _add_saved_options(error, dialect, overrides) from None
            column = table[name]
            if isinstance(feature, NumericFeature):
                feature.validate_symbol(column, file_dialect)
                column = feature.parse_values(column, file_dialect)
            feature_table[feature.column] = column
    column_errors.raise_errors()
    if duplicates := [
        name for name, count in Counter(name_by_column.values()).items() if count > 1
    ]:
        raise ValueError(f"The column {duplicates[0]!r} matches several of the model's columns.")
    offset = _parse_offset(table, fit, arguments.offset or encoding.offset_column, file_dialect)
    X, counts = encoding.build_matrix(feature_table, file_dialect, row_count)
    if not len(feature_indices):  # A model that selected nothing still needs a matrix.
        X, feature_indices = np.zeros((row_count, 1)), np.zeros(1, np.int64)
    fit = replace(fit, _coef=fit._coef[..., feature_indices], feature_names=None)
    text = _format_csv(table, encoding.identifiers, _predict_columns(fit, X, offset))

    notes = [
        f"{label}: {format_counts(+column_counts)}"  # Unary plus drops the zero counts.
        for label, column_counts in (
            ("Missing values", counts.missing),
            ("Unseen categories", counts.unseen),
        )
        if column_counts.total()
    ]
    if dialect != overrides:
        notes.append(_describe_options(dialect))
    for note in notes:
        print(escape_unprintable(note), file=sys.stderr)
    if arguments.out:
        return CommandOutput("", {arguments.out: text.encode()})
    return CommandOutput(text, {})


def _parse_offset(table: Table, fit: Fit, name: str | None, dialect: Dialect) -> FloatArray | None:
    if name is None:
        if fit._target_spec.has_offset:
            raise ValueError("This model was fitted with an offset. Pass its column to --offset.")
        return None
    name = table.resolve_name(name, "offset column")
    offset = parse_numbers(name, table[name], dialect)
    if (is_missing := np.isnan(offset)).any():
        raise ValueError(f"The offset {name!r} is missing in data row {is_missing.argmax() + 1}.")
    return offset


def _predict_columns(fit: Fit, X: Any, offset: FloatArray | None) -> dict[str, list[Any]]:
    """Return the output columns by name: any class probabilities, and then the predictions."""
    outputs = np.atleast_2d(fit.predict(X, offset=offset).T).tolist()
    suffixes = [""] if len(outputs) == 1 else [f" {index + 1}" for index in range(len(outputs))]
    columns: dict[str, Any] = {}
    if fit.classes is not None:
        probabilities = fit.predict_proba(X, offset=offset).reshape(
            X.shape[0], len(outputs), len(fit.classes)
        )
        for suffix, by_class in zip(
            suffixes, probabilities.transpose(1, 2, 0).tolist(), strict=True
        ):
            names = (f"probability{suffix}={label}" for label in fit.classes.tolist())
            columns |= dict(zip(names, by_class, strict=True))
        outputs = [[_escape_formula(str(label)) for label in labels] for labels in outputs]
    return columns | {
        f"prediction{suffix}": values for suffix, values in zip(suffixes, outputs, strict=True)
    }


def _format_csv(table: Table, identifiers: list[str], predictions: dict[str, list[Any]]) -> str:
    """Format the `identifiers` columns that `table` has, followed by `predictions`."""
    header, columns = [], []
    by_folded_name = {name.casefold(): column for name, column in table.items()}
    for name in identifiers:
        if isinstance(column := table.get(name, by_folded_name.get(name.casefold())), TextColumn):
            header.append(_escape_formula(name))
            columns.append(
                np.array(list(map(_escape_formula, column.values)), object)[column.codes]
            )
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([*header, *predictions])
    writer.writerows(zip(*columns, *predictions.values(), strict=True))
    return stream.getvalue()


def _add_saved_options(error: ValueError, dialect: Dialect, overrides: Dialect) -> ValueError:
    return error if dialect == overrides else ValueError(f"{error} {_describe_options(dialect)}")


def _describe_options(dialect: Dialect) -> str:
    return f"With the model's saved options, the table was read with {dialect.format_flags()}"


def _find_column(table: Table, name: str, encoding: Encoding) -> str:
    """Return the key of `table` that matches the model's column `name`."""
    if encoding.is_format_1 and name not in table:
        # Format 1 stored the columns t and T as t and T_1.
        original = DUPLICATE_SUFFIX.sub("", name)
        if original in table and sum(key.casefold() == original.casefold() for key in table) > 1:
            return original
    try:
        header_name = table.resolve_name(name)
    except ValueError as error:
        raise ValueError(f"The table lacks a column that the model needs. {error}") from None
    if header_name == normalize_text(name):
        return header_name
    training_columns = encoding.training_columns or [
        feature.column for feature in encoding.features
    ]
    if header_name in training_columns:
        raise ValueError(
            f"The table lacks a column that the model needs: {name!r}. "
            f"In the training data, {header_name!r} was a different column."
        )
    return header_name


def _load_encoding(fit: Fit) -> Encoding:
    """Return the saved encoding, or an all-numeric one for a model saved from Python."""
    if fit._encoding:
        return fit._encoding
    if fit.feature_names is None:
        raise ValueError("This model was fitted on an array, so it has no column names to match.")
    return Encoding.from_features([NumericFeature(name) for name in fit.feature_names])


def _escape_formula(value: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `value` as a formula."""
    is_formula = value.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-\d+", value)
    return "'" + value if is_formula else value
