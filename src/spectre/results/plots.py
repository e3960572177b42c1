"""Plots of the results. Each function takes an Axes, or None to create one, and returns it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spectre.runtime.types import FloatArray, IndexArray

_BLUE, _ORANGE, _GRAY = "#1f6fb2", "#d9730d", "0.72"
# Longer feature names are truncated, so that the labels do not shrink the plot area.
_MAX_LABEL_LENGTH = 28
# The vertical distance between line labels, as a fraction of the axes height.
_LABEL_SPACING = 0.045
# The alphas at which an error curve shows the number of selected features.
_TOP_TICK_COUNT = 9


def _get_or_create_axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('plot() needs matplotlib: pip install "spectre-elastic[plot]"') from error
    ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _format_label(name: str) -> str:
    """Truncate `name`, and escape the dollar signs that matplotlib would parse as mathtext."""
    if len(name) > _MAX_LABEL_LENGTH:
        name = name[: _MAX_LABEL_LENGTH - 1] + "…"
    return name.replace("$", r"\$")


def _configure_alpha_axis(ax: Any, alphas: FloatArray) -> None:
    if alphas.all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=alphas[alphas > 0].min(initial=1.0))
    ax.set_xlabel("alpha")
    ax.xaxis.set_inverted(True)


def _plot_bars(ax: Any, names: Sequence[str], values: FloatArray, colors: Sequence[str]) -> Any:
    ax = _get_or_create_axes(ax)
    ax.barh(np.arange(len(values)), values, color=colors)
    ax.set_yticks(np.arange(len(values)), [_format_label(name) for name in names])
    ax.yaxis.set_inverted(True)
    ax.margins(y=0.01)
    return ax


def _separate_labels(heights: FloatArray) -> FloatArray:
    """Shift the sorted label `heights`, in axes coordinates, so that no labels overlap."""
    spacing = min(_LABEL_SPACING, 1 / max(len(heights), 1))
    offsets = spacing * np.arange(len(heights))
    shifted_up = np.maximum.accumulate(heights - offsets)
    shifted_down = np.minimum.accumulate((heights - offsets)[::-1])[::-1]
    centers: FloatArray = np.clip((shifted_up + shifted_down) / 2, 0, 1 - spacing * len(heights))
    return centers + offsets


def plot_coefficients(
    ax: Any, names: Sequence[str], values: FloatArray, axis_label: str, title: str
) -> Any:
    ax = _plot_bars(ax, names, values, [_BLUE if value > 0 else _ORANGE for value in values])
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set(xlabel=axis_label, title=title)
    return ax


def plot_frequencies(ax: Any, names: Sequence[str], values: FloatArray, threshold: float) -> Any:
    ax = _plot_bars(ax, names, values, [_BLUE if value >= threshold else _GRAY for value in values])
    ax.axvline(
        threshold, color="black", linestyle="--", linewidth=1, label=f"threshold {threshold:.2f}"
    )
    ax.set(xlabel="selection frequency", xlim=(0, 1))
    ax.legend(loc="lower right")
    return ax


def plot_path(
    ax: Any, alphas: FloatArray, values: FloatArray, names: Sequence[str], axis_label: str
) -> Any:
    """Plot `values` (m, s) against decreasing `alphas`, and label the first lines with `names`."""
    ax, label_count = _get_or_create_axes(ax), len(names)
    marker = "o" if len(alphas) == 1 else ""
    lines = ax.plot(alphas, values[:, :label_count], marker=marker, zorder=3) if names else []
    if values.shape[1] > label_count:
        ax.plot(alphas, values[:, label_count:], marker=marker, color=_GRAY, linewidth=0.6)
    _configure_alpha_axis(ax, alphas)
    ax.set_ylabel(axis_label)
    ax.margins(x=0.0 if len(alphas) > 1 else 0.1)
    y_min, y_max = ax.get_ylim()
    order = np.argsort(values[-1, :label_count])
    heights = _separate_labels((values[-1, order] - y_min) / (y_max - y_min))
    for index, height in zip(order, heights, strict=True):
        color = lines[index].get_color()
        ax.annotate(
            _format_label(names[index]),
            (alphas[-1], values[-1, index]),
            (1.04, height),
            textcoords="axes fraction",
            color=color,
            va="center",
            fontsize="small",
            arrowprops={"arrowstyle": "-", "color": color, "linewidth": 0.5, "relpos": (0, 0.5)},
            annotation_clip=False,
        )
    return ax


def plot_error_curve(
    ax: Any,
    alphas: FloatArray,
    mean_error: FloatArray,
    standard_error: FloatArray,
    marked_alphas: dict[str, FloatArray],
    error_name: str,
    selected_counts: IndexArray,
) -> Any:
    """Plot each column of `mean_error` (m, c), with vertical lines at `marked_alphas`."""
    ax, order = _get_or_create_axes(ax), np.argsort(alphas)
    for means, error_bars in zip(mean_error[order].T, standard_error[order].T, strict=True):
        ax.errorbar(alphas[order], means, error_bars, fmt=".", ecolor=_GRAY, elinewidth=0.8)
    for (name, values), style in zip(marked_alphas.items(), ("--", ":"), strict=True):
        for index, alpha in enumerate(values):
            label = f"{name} = {alpha:.3g}" if len(values) == 1 else name
            ax.axvline(
                alpha, color="black", linestyle=style, linewidth=1, label=None if index else label
            )
    _configure_alpha_axis(ax, alphas)
    ax.set_ylabel(f"cross-validated {error_name}")
    ticks = order[np.unique(np.linspace(0, len(order) - 1, _TOP_TICK_COUNT).round().astype(int))]
    top_axis = ax.secondary_xaxis("top")
    top_axis.set_xticks(alphas[ticks], [f"{count:,}" for count in selected_counts[ticks]])
    top_axis.set_xticks([], minor=True)
    top_axis.set_xlabel("selected features")
    ax.legend()
    return ax
