"""Formatting of features, alphas and duality gaps for printed summaries and plots."""

import html
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from spectre.inputs.feature_groups import FeatureGroups
from spectre.runtime.types import FloatArray, IndexArray
from spectre.tables.frames import FeatureNames

_MAX_LISTED_FEATURES = 6
MAX_HTML_ROWS = 10


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, so that a terminal does not interpret them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def get_feature_labels(names: FeatureNames | None, feature_indices: IndexArray) -> list[str]:
    return [names[index] if names else f"x{index}" for index in feature_indices.tolist()]


def select_largest(values: FloatArray, count: int) -> IndexArray:
    """Return the indices of up to `count` nonzero `values`, by decreasing magnitude."""
    magnitudes = np.abs(values)
    order = np.argsort(-magnitudes, kind="stable")[:count]
    return order[magnitudes[order] > 0]


def format_largest(names: FeatureNames | None, values: FloatArray) -> str:
    """List the features whose `values` (p,) have the largest magnitudes."""
    indices = select_largest(values, _MAX_LISTED_FEATURES)
    labels = get_feature_labels(names, indices)
    items = [f"{label} {value:.4g}" for label, value in zip(labels, values[indices], strict=True)]
    if np.count_nonzero(values) > _MAX_LISTED_FEATURES:
        items.append("…")
    return escape_unprintable(", ".join(items)) or "none"


def reduce_outputs(coef: FloatArray) -> FloatArray:
    """Reduce `coef` (p,) or (k, p) to one value per feature: with several outputs, their norm."""
    coef = np.atleast_2d(coef)
    return np.asarray(coef[0] if len(coef) == 1 else np.linalg.norm(coef, axis=0))


def reduce_groups(
    values: FloatArray,
    feature_indices: IndexArray,
    names: FeatureNames | None,
    groups: FeatureGroups | None,
) -> tuple[FloatArray, list[str]]:
    """Return the norm of each group in `values` (..., s) and its label; or else each feature's."""
    if groups is None:
        return values, get_feature_labels(names, feature_indices)
    group_indices, positions = np.unique(groups.indices[feature_indices], return_inverse=True)
    squares = np.zeros((len(group_indices), *values.shape[:-1]))
    np.add.at(squares, positions, values.T**2)
    return np.sqrt(squares.T), list(map(str, groups.get_labels(group_indices)))


def format_axis_label(is_effect: bool, output_count: int, groups: FeatureGroups | None) -> str:
    """Describe the values of `reduce_outputs` and `reduce_groups`."""
    label = "effect (coefficient × standard deviation)" if is_effect else "coefficient"
    if groups:
        return f"{label.split()[0]}, as a norm over each group"
    return label if output_count == 1 else f"{label.split()[0]}, as a norm across outputs"


def format_html(summary: str, columns: dict[str, list[Any]], row_count: int) -> str:
    """Format `summary` above a table of `columns`, which are the first of `row_count` rows."""

    def format_row(tag: str, cells: Iterable[Any]) -> str:
        texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in texts)}</tr>"

    rows = [format_row("td", cells) for cells in zip(*columns.values(), strict=True)]
    remainder = f"<p>and {row_count - len(rows):,} more</p>" if row_count > len(rows) else ""
    # These classes keep a notebook from typesetting the text between two dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(summary)}</p><table>'
        f"<thead>{format_row('th', columns)}</thead><tbody>{''.join(rows)}</tbody></table>"
        f"{remainder}</div>"
    )


def format_family(name: str) -> str:
    """Return the first argument of a printed result, which is empty for the default family."""
    return "" if name == "gaussian" else f"family={name!r}, "


def format_alpha(alpha: Any) -> str:
    """Format a scalar `alpha`, or the range of an array of per-output alphas."""
    return f"{alpha:.4g}" if isinstance(alpha, float) else f"{alpha.min():.4g} to {alpha.max():.4g}"


def compute_relative_gap(gap: float, objective: float) -> float:
    """Return `gap / objective`. If `objective` is 0, return 0 for a zero `gap`, else infinity."""
    if objective > 0:
        return gap / objective
    return math.inf if gap else 0.0


def is_roundoff_gap(gap: float, objective: float, converged: bool, tol: float = 1.0) -> bool:
    """Return whether a fit converged only because `gap` is at the level of round-off.

    Its objective is then near 0, so the relative gap is meaningless. `tol` is an upper bound on
    the tolerance of the fit.
    """
    return converged and compute_relative_gap(gap, objective) >= tol


def format_relative_gap(gap: float, objective: float, converged: bool, tol: float = 1.0) -> str:
    if is_roundoff_gap(gap, objective, converged, tol):
        return "round-off"
    return f"{compute_relative_gap(gap, objective):.1e}"
