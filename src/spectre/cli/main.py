"""The `spectre` command: argument parsing, validation and error reporting."""

import sys
import warnings
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from spectre.cli.fit import run_fit
from spectre.cli.output import write_output
from spectre.cli.predict import run_predict
from spectre.families.factory import DEFAULT_TWEEDIE_POWER, FAMILY_NAMES, TIE_RULES
from spectre.inputs import scalars
from spectre.results.formatting import escape_unprintable
from spectre.selection.scoring import ERROR_NAMES
from spectre.tables.dates import validate_date_format
from spectre.tables.dialect import Dialect

_FIT_EXAMPLES = """\
  spectre fit houses.csv --target price --out houses.model
  spectre fit houses.csv --target price --rule 1se --exclude agent --plot houses.png
  spectre fit patients.csv --target days --event died
  spectre fit export.csv --target price --encoding cp1252 --json
"""
_PREDICT_EXAMPLES = "  spectre predict houses.model new.csv --out prices.csv\n"


def _build_help_options(description: str, examples: str) -> dict[str, Any]:
    return {
        "description": description,
        "epilog": f"examples:\n{examples}",
        "formatter_class": RawDescriptionHelpFormatter,
    }


def _parse_separator(text: str) -> str:
    return "\t" if text in (r"\t", "tab") else text


def _build_parser() -> ArgumentParser:
    description = "Fit an elastic-net model to a table, and predict with it."
    parser = ArgumentParser(
        "spectre", **_build_help_options(description, _FIT_EXAMPLES + _PREDICT_EXAMPLES)
    )
    parser.add_argument("--version", action="version", version=version("spectre-elastic"))
    commands = parser.add_subparsers(required=True, dest="command")

    description = "Fit a model on standardized features. Cross-validate unless --alpha is set."
    fit_parser = commands.add_parser(
        "fit", help="fit a model to a table", **_build_help_options(description, _FIT_EXAMPLES)
    )
    _add_fit_arguments(fit_parser)
    _add_table_arguments(fit_parser)

    description = "Write CSV with one line per table row, and the prediction in the last column."
    predict_parser = commands.add_parser(
        "predict",
        help="predict with a saved model",
        **_build_help_options(description, _PREDICT_EXAMPLES),
    )
    add_argument = predict_parser.add_argument
    add_argument("model", type=Path, metavar="MODEL", help="file saved by spectre fit --out")
    add_argument("--out", type=Path, metavar="FILE", help="output file (default: standard output)")
    add_argument("--offset", metavar="COLUMN", help="offset column (default: that of spectre fit)")
    _add_table_arguments(predict_parser)
    return parser


def _add_fit_arguments(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--target", required=True, metavar="COLUMN", help="column to predict")
    add_argument(
        "--family",
        choices=FAMILY_NAMES,
        metavar="NAME",
        help=f"{', '.join(FAMILY_NAMES)} (default: gaussian for numbers, binomial or multinomial "
        "for text, and cox with --event)",
    )
    add_argument("--out", type=Path, metavar="MODEL", help="file to save the model to")
    add_argument(
        "--alpha", type=float, metavar="A", help="penalty strength (default: by cross-validation)"
    )
    add_argument(
        "--l1-ratio",
        type=float,
        metavar="R",
        help="from 0 (ridge) to 1 (lasso) (default: s / (1 + s), where s is the standard deviation "
        "of the target)",
    )
    add_argument(
        "--group-categories",
        action="store_true",
        help="select all values of a categorical column together, by the group lasso",
    )
    add_argument(
        "--within-group-ratio",
        type=float,
        metavar="T",
        help="with --group-categories, from 0 (whole columns, the default) to 1 (single values)",
    )
    add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="plot the regularization path and the error curve (.png, .svg, .pdf)",
    )
    add_argument("--json", action="store_true", help="print the report as one JSON object")
    for flag, help_text in (
        ("--exclude", "columns to ignore"),
        ("--keep", "columns to use as features even if they look like row identifiers"),
        ("--categorical", "columns to one-hot encode even if they hold numbers or dates"),
        ("--unpenalized", "columns whose coefficients have no penalty, and so are always selected"),
    ):
        add_argument(flag, action="extend", nargs="+", default=[], metavar="COLUMN", help=help_text)
    for flag, help_text in (
        ("--weights", "column of sample weights"),
        ("--offset", "column to add to the linear predictor, such as a log exposure"),
        (
            "--event",
            "for Cox, the column that is 1 for an event at the target's time, 0 if censored",
        ),
        ("--start", "for Cox, the column of the times after which the rows are at risk"),
        ("--strata", "for Cox, the column whose values have separate baseline hazards"),
    ):
        add_argument(flag, metavar="COLUMN", help=help_text)
    add_argument("--ties", choices=TIE_RULES, default=TIE_RULES[0], help="for Cox (default: efron)")
    add_argument(
        "--tweedie-power",
        type=float,
        default=DEFAULT_TWEEDIE_POWER,
        metavar="P",
        help="from 1 to 2 (default: 1.5)",
    )
    add_argument("--folds", type=int, default=5, metavar="K", help="number of folds (default: 5)")
    add_split_argument = parser.add_mutually_exclusive_group().add_argument
    for flag, help_text in (
        ("--groups", "column of ids whose rows are never split between folds"),
        ("--time", "column of times: each fold trains on the past, and tests on the next period"),
    ):
        add_split_argument(flag, metavar="COLUMN", help=help_text)
    add_argument(
        "--scoring",
        choices=ERROR_NAMES,
        default="deviance",
        metavar="NAME",
        help=f"error to minimize: {', '.join(ERROR_NAMES)} (default: deviance)",
    )
    add_argument("--seed", type=int, default=0, help="seed of the fold assignment (default: 0)")
    add_argument(
        "--rule",
        choices=["min", "1se"],
        default="min",
        help="select the alpha with the lowest error (min, the default), or the largest alpha "
        "within one standard error of it (1se)",
    )


def _add_table_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "table", type=Path, metavar="TABLE", help="CSV, TSV, Excel or Parquet file with a header"
    )
    description = "fit saves these in the model, and predict uses the saved values as defaults"
    add_argument = parser.add_argument_group("read options", description).add_argument
    add_argument(
        "--separator",
        "--sep",
        type=_parse_separator,
        metavar="CHAR",
        help=r"field separator; use \t or tab for a tab (default: inferred)",
    )
    add_argument("--quote", metavar="CHAR", help='quote character (default: ")')
    add_argument(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="decimal point or comma (default: inferred)",
    )
    add_argument("--thousands", metavar="MARK", help="thousands separator")
    add_argument(
        "--encoding", metavar="NAME", help="text encoding, such as cp1252 (default: UTF-8)"
    )
    add_argument("--skip", type=int, metavar="N", help="number of lines before the header")
    add_argument("--sheet", metavar="NAME", help="sheet of a workbook (default: the first)")
    add_argument(
        "--missing",
        action="append",
        metavar="MARKER",
        help="additional word or number that marks a missing value; may be repeated",
    )
    add_argument("--date-format", metavar="FORMAT", help="strptime format, such as %%d/%%m/%%Y")


def _validate_arguments(arguments: Namespace) -> None:
    """Reject invalid arguments before the table is read."""
    values = vars(arguments)
    for name, validate_value in (
        ("alpha", scalars.validate_non_negative),
        ("l1_ratio", scalars.validate_fraction),
        ("within_group_ratio", scalars.validate_fraction),
        ("skip", scalars.validate_non_negative_int),
    ):
        if values.get(name) is not None:
            validate_value(f"--{name.replace('_', '-')}", values[name])
    if values.get("within_group_ratio") is not None and not arguments.group_categories:
        raise ValueError("--within-group-ratio needs --group-categories.")
    for name in ("separator", "quote"):
        if len((values[name] or "").encode()) > 1:
            raise ValueError(f"--{name} must be one ASCII character, not {values[name]!r}.")
    if arguments.date_format:
        validate_date_format(arguments.date_format)
    if arguments.thousands == (arguments.decimal or "."):
        raise ValueError("--thousands must differ from --decimal, which is a point by default.")
    used_files = {values[name].resolve() for name in ("table", "model") if name in values}
    for name in ("out", "plot"):
        if (file := values.get(name)) is None:
            continue
        resolved_file = file.resolve()
        if resolved_file in used_files:
            raise ValueError(f"--{name} would overwrite {file}, which this command also uses.")
        if resolved_file.is_dir() or not (file.exists() or resolved_file.parent.is_dir()):
            raise ValueError(f"--{name} must name a file in an existing directory, not {file}.")
        used_files.add(resolved_file)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`. On failure, print a line for each error and exit with status 1."""
    arguments = _build_parser().parse_args(argv)
    dialect = Dialect.from_options(vars(arguments))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"spectre: {message}", file=sys.stderr
            )
            warnings.simplefilter("always", UserWarning)
            _validate_arguments(arguments)
            run_command = {"fit": run_fit, "predict": run_predict}[arguments.command]
            write_output(run_command(arguments, dialect))
    except (ValueError, OSError, ImportError, MemoryError, ExceptionGroup) as error:
        for cause in error.exceptions if isinstance(error, ExceptionGroup) else [error]:
            print(f"spectre: error: {escape_unprintable(str(cause))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
