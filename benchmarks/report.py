"""Markdown formatting of benchmark results."""

import os
import platform
from statistics import geometric_mean

from threadpoolctl import threadpool_info

LAYOUT_LABELS = {"rows": "row-major", "columns": "column-major"}


def format_environment(versions: dict) -> str:
    """Describe the hardware and solver versions. A version of None marks a skipped solver."""
    blas = next((library for library in threadpool_info() if library["user_api"] == "blas"), {})
    installed = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    skipped = ", ".join(name for name, version in versions.items() if not version)
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), BLAS kernels {blas.get('architecture')}; "
        f"{installed}." + (f" Skipped because installation failed: {skipped}." if skipped else "")
    )


def compute_speedup(result: dict, layout: str = "rows") -> float:
    return result["peer"]["seconds"] / result["spectre"][layout]


def format_random_case(index: int, result: dict) -> str:
    peer = result["peer"]
    label, prefix = (f"{peer['peer']}, {peer['setting']}", "") if peer["passed"] else ("none", "> ")
    cells = (
        prefix + _format_ms(peer["seconds"]),
        _format_ms(result["spectre"]["rows"]),
        f"{prefix}{compute_speedup(result):.1f}×",
    )
    return f"| {index} | {result['problem']} | {label} | {' | '.join(cells)} |"


def _format_ms(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def format_tables(results: dict) -> str:
    """Format one table per task and `l1_ratio`."""
    groups = {}
    for key, result in results.items():
        workload, task, l1_ratio = key.split()
        groups.setdefault((task, l1_ratio), {})[workload] = result
    return "\n\n".join(
        f"### {task}, l1_ratio {l1_ratio}\n\n{_format_table(group)}"
        for (task, l1_ratio), group in groups.items()
    )


def _format_table(results: dict) -> str:
    lines = [
        "| workload | fastest peer, setting, tolerance | peer (ms) | Spectre (ms) "
        "| speedup | speedup, column-major | `X.T @ X` (ms) |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for workload, result in results.items():
        cells = ["none", "", _format_ms(result["spectre"]["rows"]), "", ""]
        if peer_result := result["peer"]:
            bound_prefix = "" if peer_result["passed"] else "> "
            cells[:2] = (
                f"{peer_result['peer']}, {peer_result['setting']}, {peer_result['tol']:.0e}",
                bound_prefix + _format_ms(peer_result["seconds"]),
            )
            cells[3:] = (
                f"{bound_prefix}{compute_speedup(result, layout):.1f}×" for layout in LAYOUT_LABELS
            )
        lines.append(f"| {' | '.join([workload, *cells, _format_ms(result['gram'])])} |")
    if results_with_peer := [result for result in results.values() if result["peer"]]:
        row_major, column_major = (
            geometric_mean(compute_speedup(result, layout) for result in results_with_peer)
            for layout in LAYOUT_LABELS
        )
        lines.append(f"| **geometric mean** | | | | **{row_major:.1f}×** | {column_major:.1f}× | |")
    return "\n".join(lines)


def format_cell(result: dict | None) -> str:
    if not result or not (peer := result["peer"]):
        return "not run"
    speedup = f"{'' if peer['passed'] else '> '}{compute_speedup(result):.1f}×"
    return f"{speedup} ({_format_ms(result['spectre']['rows'])}; {peer['peer']})"


def format_summary(results: dict, workloads: list[str], tasks: list[str], l1_ratios) -> str:
    """Format one table, with a row per workload and a column per task and `l1_ratio`."""
    columns = [f"{task} {l1_ratio}" for task in tasks for l1_ratio in l1_ratios]

    def format_mean(column: str) -> str:
        measured = [results.get(f"{workload} {column}") for workload in workloads]
        speedups = [compute_speedup(result) for result in measured if result and result["peer"]]
        return f"**{geometric_mean(speedups):.1f}×**" if speedups else ""

    rows = [
        ["workload", *(column.replace(" ", ", l1_ratio ") for column in columns)],
        ["---", *["--:"] * len(columns)],
        *(
            [workload, *(format_cell(results.get(f"{workload} {column}")) for column in columns)]
            for workload in workloads
        ),
        ["**geometric mean**", *map(format_mean, columns)],
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
