"""The `spectre fit` command."""

import io
import json
from argparse import Namespace
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from spectre.cli.column_parser import parse_feature, warn_on_similar_levels
from spectre.cli.identifiers import has_identifier_name, is_identifier_column
from spectre.cli.output import CommandOutput
from spectre.cli.report import build_report, format_report
from spectre.cli.summary_rows import drop_non_data_rows
from spectre.cli.table import GENERATED_NAME, ColumnErrors, Table
from spectre.cli.table_reader import read_table
from spectre.cli.target import Target, extract_target
from spectre.data.loading import load_data_source
from spectre.fitting import fit_path
from spectre.inputs.options import Settings
from spectre.inputs.quadratic_models import build_validated_model
from spectre.results.cross_validation import CrossValidation
from spectre.results.fit import Fit
from spectre.results.path import Path
from spectre.runtime.types import BoolArray
from spectre.selection.cross_validation import cross_validate_with_source
from spectre.selection.grid_search import compute_default_l1_ratio
from spectre.tables.columns import TextColumn, get_missing_mask, select_rows
from spectre.tables.dialect import Dialect
from spectre.tables.encoding import Encoding
from spectre.tables.features import CategoricalFeature, Feature, NumericFeature, compute_mean

_FEATURE_REMEDY = "You can also pass the column to --categorical or --exclude."


def run_fit(arguments: Namespace, dialect: Dialect) -> CommandOutput:
    """Fit a model to the table, and return the report and the files to write."""
    if arguments.plot and not find_spec("matplotlib"):
        raise ImportError('--plot needs matplotlib: pip install "spectre-elastic[plot]"')
    table, dialect = read_table(arguments.table, dialect, dict.fromkeys(arguments.categorical, ()))
    empty_count = drop_non_data_rows(table, dialect)
    training_columns = list(table)
    unpenalized_columns = list(map(table.resolve_name, arguments.unpenalized))
    target, features, identifiers = _parse_table(table, arguments, dialect)
    encoding = Encoding(
        target.name, features, identifiers, training_columns, dialect, target.offset_column
    )
    if unused := sorted(set(unpenalized_columns) - {feature.column for feature in features}):
        raise ValueError(f"--unpenalized names {unused[0]!r}, which is not a feature. See --keep.")
    X, counts = encoding.build_matrix(table, dialect, len(target.y))
    options: dict[str, Any] = {
        "feature_names": encoding.feature_names,
        "penalty_factor": encoding.expand_columns(dict.fromkeys(unpenalized_columns, 0.0)) or None,
    }
    if arguments.group_categories:
        options["feature_groups"] = encoding.feature_columns
        options["within_group_ratio"] = arguments.within_group_ratio or 0.0

    fit, path, cv = _fit_model(X, target, arguments, options)
    fit = replace(fit, _encoding=encoding)
    report = build_report(target.name, fit, path._statistics, cv, arguments) | {
        "rows": len(target.y),
        "rows_without_target": int(np.count_nonzero(~target.has_target)) + empty_count,
        "missing_values": {name: count for name, count in counts.missing.items() if count},
        "identifiers": identifiers,
        "empty_columns": [name for name in table if not GENERATED_NAME.fullmatch(name)],
    }
    text = json.dumps(report) if arguments.json else format_report(report)
    files = {}
    if arguments.out:
        archive = io.BytesIO()
        fit._write_archive(archive)
        files[arguments.out] = archive.getvalue()
    if arguments.plot:
        files[arguments.plot] = _render_plot(fit, path, cv, arguments.plot.suffix[1:] or "png")
    return CommandOutput(text + "\n", files)


def _parse_table(
    table: Table, arguments: Namespace, dialect: Dialect
) -> tuple[Target, list[Feature], list[str]]:
    """Return the target, features and identifiers. `table` keeps the features and empty columns."""
    categorical_columns, kept_columns, excluded_columns = (
        {table.resolve_name(name) for name in names}
        for names in (arguments.categorical, arguments.keep, arguments.exclude)
    )
    column_errors, parsed = ColumnErrors(), dict[str, NumericFeature]()
    with column_errors.collect_error(table.resolve_name(arguments.target, "target")):
        target = extract_target(table, arguments, dialect)
    for name, column in list(table.items()):
        if name in excluded_columns:
            del table[name]
        elif name not in categorical_columns:
            with column_errors.collect_error(name, _FEATURE_REMEDY):
                table[name], parsed[name] = parse_feature(name, column, dialect)
    column_errors.raise_errors()

    weights, has_target = target.options.get("weights"), target.has_target
    row_count, has_all_targets = _count_nonempty_rows(table, has_target), has_target.all()
    identifiers, features = [], list[Feature]()
    if len(table) == 1 and not any(map(has_identifier_name, table)):
        # An only column that counts from 1 is a dose or a time, and no row number.
        kept_columns |= {name for name, column in table.items() if isinstance(column, np.ndarray)}
    for name, column in list(table.items()):
        may_be_identifier = name in parsed and parsed[name].kind == "numeric"
        if (
            may_be_identifier
            and name not in kept_columns
            and is_identifier_column(name, column, row_count)
        ):
            identifiers.append(name)
            del table[name]
            continue
        column = table[name] = column if has_all_targets else select_rows(column, has_target)
        if isinstance(column, TextColumn):
            if any(column.values):
                features.append(feature := CategoricalFeature.from_column(name, column, dialect))
                warn_on_similar_levels(name, feature.levels, dialect)
        elif (mean := compute_mean(column, weights)) is not None:
            features.append(replace(parsed[name], mean=mean))
    if not features:
        message = f"No column is left to predict {target.name!r} from."
        if identifiers:
            message += f" To use the identifier column {identifiers[0]!r}, pass it to --keep."
        raise ValueError(message)
    return target, features, identifiers


def _fit_model(
    X: Any, target: Target, arguments: Namespace, options: dict[str, Any]
) -> tuple[Fit, Path, CrossValidation | None]:
    """Return the fit, the path to plot, and the cross-validation if `--alpha` is not set."""
    y = target.y
    options = options | target.options | {"standardize": True, "l1_ratio": arguments.l1_ratio}
    if arguments.alpha is None:
        options |= target.split_options
        cv, _ = cross_validate_with_source(
            X,
            y,
            load_data_source,
            False,
            seed=arguments.seed,
            rule=arguments.rule,
            scoring=arguments.scoring,
            **options,
        )
        return cv.best, cv.path, cv
    if arguments.l1_ratio is None:
        settings = Settings.from_options(target.options)
        rows = settings.validate_rows(np.zeros((len(y), 1)), y).encode_classes()
        options["l1_ratio"] = compute_default_l1_ratio(build_validated_model(rows, True), settings)
    path = fit_path(X, y, [arguments.alpha], **options)
    return path[0], fit_path(X, y, **options) if arguments.plot else path, None


def _count_nonempty_rows(table: Table, has_target: BoolArray) -> int:
    """Count the rows that have a target, or a value in any column of `table`."""
    is_empty = ~has_target
    for column in table.values():
        if not is_empty.any():
            break
        is_empty &= get_missing_mask(column)
    return int(np.count_nonzero(~is_empty))


def _render_plot(fit: Fit, path: Path, cv: CrossValidation | None, image_format: str) -> bytes:
    """Return an image of `path`, next to the error curve of `cv` if there is one."""
    panel_count = 2 if cv else 1
    figure = Figure((7 * panel_count, 4.8), layout="constrained")
    axes = figure.subplots(1, panel_count, squeeze=False)[0]
    path.plot(axes[0])
    axes[0].axvline(fit.alpha, color="black", linestyle="--", linewidth=1)
    if cv:
        cv.plot(axes[1])
    image = io.BytesIO()
    figure.savefig(image, format=image_format)
    return image.getvalue()
