"""The report of `spectre fit`: its JSON fields and their text form."""

from argparse import Namespace
from typing import Any

import numpy as np

from spectre.inputs.options import Settings
from spectre.results.cross_validation import CrossValidation
from spectre.results.fit import Fit
from spectre.results.formatting import (
    compute_relative_gap,
    escape_unprintable,
    get_feature_labels,
    is_roundoff_gap,
    reduce_outputs,
    select_largest,
)
from spectre.selection.scoring import ERROR_NAMES
from spectre.subproblem.statistics import SummaryStatistics

_MAX_LISTED_COLUMNS = 4


def build_report(
    target: str,
    fit: Fit,
    statistics: SummaryStatistics,
    cv: CrossValidation | None,
    arguments: Namespace,
) -> dict[str, Any]:
    """Return the JSON fields that describe the model, with features by decreasing effect."""
    coef, classes = fit.coef, None if fit.classes is None else fit.classes.tolist()
    effects = reduce_outputs(fit._compute_effects())
    order = select_largest(effects, coef.shape[-1])
    names = get_feature_labels(fit.feature_names, order)
    report = {
        "target": target,
        "family": fit.family,
        **({} if classes is None else {"classes": classes}),
        "features": coef.shape[-1],
        "alpha": fit.alpha,
        "l1_ratio": fit.l1_ratio,
        "intercept": fit.intercept.tolist(),
        "coef": dict(zip(names, coef.T[order].tolist(), strict=True)),
        "effect": dict(zip(names, effects[order].tolist(), strict=True)),
        "objective": fit.objective,
        "gap": fit.gap,
        "converged": fit.converged,
    }
    if arguments.group_categories:
        report["selected_columns"] = fit.selected_groups
    if cv:
        alpha_index = cv.alphas.tolist().index(fit.alpha)
        error = cv.mean_error.item(alpha_index)
        errors = {}
        if fit.family == "gaussian" and arguments.scoring in ("deviance", "mse"):
            variance = statistics.y_squared_norms.item()
            errors = {"mse": error, "r2": 1 - error / variance if variance else float(error == 0)}
        standard_error = cv.standard_error.item(alpha_index)
        report["cv"] = {
            "folds": len(cv.fold_paths),
            "rule": arguments.rule,
            "scoring": arguments.scoring,
            "error": error,
            "standard_error": standard_error,
            **errors,
        }
    return report


def format_counts(column_counts: dict[str, int]) -> str:
    """Format the total of `column_counts`, followed by the columns with the highest counts."""
    names = sorted(column_counts, key=lambda name: -column_counts[name])
    items = [f"{name} {column_counts[name]:,}" for name in names[:_MAX_LISTED_COLUMNS]]
    if len(names) > _MAX_LISTED_COLUMNS:
        items.append("…")
    return f"{sum(column_counts.values()):,} ({', '.join(items)})"


def _format_convergence(gap: float, objective: float, converged: bool) -> str:
    if is_roundoff_gap(gap, objective, converged, Settings.tol):
        relative_gap = "duality gap at round-off level"
    else:
        relative_gap = f"relative duality gap {compute_relative_gap(gap, objective):.1e}"
    status = "the optimum is certified" if converged else "NOT certified"
    return f"Objective {objective:.6g}, {relative_gap}: {status}"


def format_report(report: dict[str, Any]) -> str:
    lines = [
        f"Target {report['target']}: {report['rows']:,} rows, {report['features']:,} features",
        "",
    ]
    if report["family"] != "gaussian":
        classes = (
            f", classes {', '.join(map(str, report['classes']))}" if "classes" in report else ""
        )
        lines.insert(1, f"Family {report['family']}{classes}")
    if row_count := report["rows_without_target"]:
        lines.append(f"Dropped rows with no target: {row_count:,}")
    if missing_counts := report["missing_values"]:
        lines.append(
            f"Missing values imputed, or encoded as a category: {format_counts(missing_counts)}"
        )
    if names := report["identifiers"]:
        lines.append(f"Dropped identifier columns (see --groups and --keep): {', '.join(names)}")
    if names := report["empty_columns"]:
        lines.append(f"Dropped empty columns: {', '.join(names)}")
    if lines[-1]:
        lines.append("")
    lines.append(f"alpha {report['alpha']:.6g}, l1_ratio {report['l1_ratio']:.6g}")
    if cv := report.get("cv"):
        lines[-1] += f", selected by {cv['folds']}-fold cross-validation (rule {cv['rule']})"
        lines.append(
            f"Cross-validated mean squared error {cv['mse']:.4g} ± {cv['standard_error']:.2g}, "
            f"R² {cv['r2']:.3f}"
            if "r2" in cv
            else f"Cross-validated {ERROR_NAMES[cv['scoring']]} {cv['error']:.4g} "
            f"± {cv['standard_error']:.2g}"
        )
    columns = report.get("selected_columns")
    column_count = "" if columns is None else f" from {len(columns):,} columns"
    lines += [
        _format_convergence(report["gap"], report["objective"], report["converged"]),
        "",
        f"{len(report['coef']):,} features selected{column_count} "
        "(effect = coefficient × standard deviation)",
        "",
    ]
    return "\n".join(map(escape_unprintable, lines + _format_coefficients(report)))


def _format_coefficients(report: dict[str, Any]) -> list[str]:
    """Return the table of the selected features, with a column for each multinomial class."""
    headers = (
        list(map(str, report["classes"])) if report["family"] == "multinomial" else ["coefficient"]
    )
    widths = [max(12, len(header)) for header in headers]

    def format_row(effect: str, values: Any, name: str) -> str:
        cells = (
            value if isinstance(value, str) else f"{value:.5g}"
            for value in np.atleast_1d(values).tolist()
        )
        return "  ".join([f"{effect:>12}", *map(str.rjust, cells, widths, strict=True), name])

    lines = [format_row("effect", headers, "feature")]
    lines += [
        format_row(f"{report['effect'][name]:.5g}", coef, name)
        for name, coef in report["coef"].items()
    ]
    if report["family"] != "cox":
        lines.append(format_row("", report["intercept"], "(intercept)"))
    return lines
