"""Write the stored results into docs/benchmarks.md and redraw docs/speed.png."""

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator

from benchmarks import family_workloads, group_workloads, report, summary, workloads
from benchmarks.__main__ import SINGLE_OUTPUT_TASKS, read_json
from benchmarks.page import PAGE_FILE, replace_section
from benchmarks.solvers import CACHE_DIRECTORY, RANDOM_RESULTS_FILE, REPOSITORY_ROOT, RESULTS_FILE

FIGURE_FILE = REPOSITORY_ROOT / "docs" / "speed.png"
TASK_TITLES = {"fit": "One fit", "path": "A path of 100 alphas", "cv": "Cross-validation"}
# The legend label, marker, color and vertical offset of each `l1_ratio`.
L1_RATIO_STYLES = {
    "0.5": ("l1_ratio 0.5", "o", "#1f6fb2", -0.12),
    "1": ("lasso", "D", "#d9730d", 0.12),
}


def plot_speedups(results):
    """Plot the speedup on each workload, with one subplot per task, to `FIGURE_FILE`."""
    names = [*workloads.SINGLE_OUTPUT_NAMES, *family_workloads.NAMES, *group_workloads.NAMES]
    figure, axes = plt.subplots(
        ncols=len(SINGLE_OUTPUT_TASKS),
        figsize=(10, 8.5),
        sharex=True,
        sharey=True,
        layout="constrained",
    )
    for ax, task in zip(axes, SINGLE_OUTPUT_TASKS, strict=True):
        for l1_ratio, (label, marker, color, offset) in L1_RATIO_STYLES.items():
            points = [
                (report.compute_speedup(result), index + offset)
                for index, name in enumerate(names)
                if (result := results.get(f"{name} {task} {l1_ratio}"))
            ]
            speedups, positions = [point[0] for point in points], [point[1] for point in points]
            ax.scatter(speedups, positions, s=28, marker=marker, color=color, label=label, zorder=3)
        for name in (family_workloads.NAMES[0], group_workloads.NAMES[0]):
            ax.axhline(names.index(name) - 0.5, color="0.5", linewidth=0.8)
        ax.axvline(1, color="black", linewidth=1)
        ax.axvline(2, color="gray", linewidth=1, linestyle="--")
        ax.set(title=TASK_TITLES[task], xscale="log")
        ax.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20], [f"{tick}×" for tick in ticks])
        ax.xaxis.set_minor_locator(NullLocator())
        ax.grid(axis="y", color="0.9")
    axes[0].set_yticks(range(len(names)), names)
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    axes[0].legend(loc="lower right")
    figure.supxlabel("Spectre's speed over the fastest peer's, at equal accuracy", fontsize=10)
    figure.savefig(FIGURE_FILE, dpi=120)


def format_sections(results, random_results):
    """Return the text of each section that compares with peers, if it has stored results."""
    l1_ratios, tasks = list(L1_RATIO_STYLES), SINGLE_OUTPUT_TASKS

    def format_tables(names, tasks):
        keys = (f"{name} {task} {ratio}" for task in tasks for ratio in l1_ratios for name in names)
        return report.format_tables({key: results[key] for key in keys if key in results})

    glmnet_results = summary.select_default_glmnet(results)
    glmnet_names = [
        name
        for name in (*workloads.SINGLE_OUTPUT_NAMES, *family_workloads.NAMES)
        if f"{name} path 1" in glmnet_results
    ]
    paths = [result["peer"] for key, result in glmnet_results.items() if " path " in key]
    accurate_count = sum(path["is_accurate"] for path in paths)
    sections = {
        "summary": summary.format_goal_table(results, random_results),
        "single_output": format_tables(workloads.SINGLE_OUTPUT_NAMES, tasks),
        "joint": format_tables(workloads.JOINT_NAMES, ["joint"]),
        "families": report.format_summary(results, family_workloads.NAMES, tasks, l1_ratios),
        "groups": report.format_summary(results, group_workloads.NAMES, tasks, ["1"]),
        "default_glmnet": report.format_summary(glmnet_results, glmnet_names, tasks[1:], l1_ratios)
        + f"\n\nOf glmnet's {len(paths)} paths, {accurate_count} pass the accuracy check.",
        "random_problems": "\n".join(
            [
                "| case | problem | fastest peer | peer (ms) | Spectre (ms) | speedup |",
                "|--:|---|---|--:|--:|--:|",
                *(
                    report.format_random_case(int(key.split()[0]), result)
                    for key, result in random_results.items()
                ),
            ]
        ),
    }
    stored_names = {key.split()[0] for key in results}
    has_results = {
        "single_output": stored_names & {*workloads.SINGLE_OUTPUT_NAMES},
        "joint": stored_names & {*workloads.JOINT_NAMES},
        "families": stored_names & {*family_workloads.NAMES},
        "groups": stored_names & {*group_workloads.NAMES},
        "default_glmnet": glmnet_names,
        "random_problems": random_results,
    }
    has_results["summary"] = all(has_results.values())
    return {name: text for name, text in sections.items() if has_results[name]}


if __name__ == "__main__":
    stored_results = read_json(RESULTS_FILE)
    sections = {file.stem: file.read_text("utf-8") for file in CACHE_DIRECTORY.glob("*.md")}
    if stored_results:
        sections |= format_sections(stored_results, read_json(RANDOM_RESULTS_FILE))
        plot_speedups(stored_results)
    page = PAGE_FILE.read_text(encoding="utf-8")
    for name, text in sections.items():
        page = replace_section(page, name, text)
    PAGE_FILE.write_text(page, encoding="utf-8")
