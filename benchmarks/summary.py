"""The table that compares the geometric mean speedups with their goals."""

from statistics import geometric_mean

from benchmarks import family_workloads, group_workloads, workloads
from benchmarks.report import compute_speedup

# The tasks of each column. A path of joint outputs is a path.
_COLUMN_TASKS = ("fit",), ("path", "joint"), ("cv",)


def select_default_glmnet(results: dict) -> dict:
    """Return `results` with glmnet at its default tolerance as the peer, where it was timed."""
    return {
        key: result | {"peer": result["glmnet_default"] | {"peer": "glmnet"}}
        for key, result in results.items()
        if result["glmnet_default"]
    }


def format_goal_table(results: dict, random_results: dict) -> str:
    def select_workloads(names):
        return {key: result for key, result in results.items() if key.split()[0] in names}

    grouped_names = [*group_workloads.NAMES, *workloads.JOINT_NAMES]
    # The results, the goal for each case, and the goals for the means.
    rows = {
        "squared loss": (select_workloads(workloads.SINGLE_OUTPUT_NAMES), 2, (3, 8, 12)),
        "other families": (select_workloads(family_workloads.NAMES), 2, (2, 3, 4)),
        "feature groups, joint outputs": (select_workloads(grouped_names), 2, (2, 3, 4)),
        "random problems, every family": (random_results, 1, (2, 3, 4)),
        "over glmnet at its default tolerance": (select_default_glmnet(results), 1, (None, 3, 4)),
    }
    lines = [
        "| workloads | one fit | path | cross-validation | worst case | cases at their goal |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for label, (row_results, case_goal, mean_goals) in rows.items():
        speedups = {key: compute_speedup(result) for key, result in row_results.items()}
        if not speedups:
            continue
        cells = [label]
        for tasks, goal in zip(_COLUMN_TASKS, mean_goals, strict=True):
            values = [speedup for key, speedup in speedups.items() if key.split()[1] in tasks]
            cells.append(f"**{geometric_mean(values):.1f}×** ({goal}×)" if values else "")
        count = sum(speedup >= case_goal for speedup in speedups.values())
        cells += [f"{min(speedups.values()):.1f}×", f"{count} of {len(speedups)} ({case_goal}×)"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
