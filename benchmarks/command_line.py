"""End-to-end benchmarks of the `spectre fit` command, including process startup."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.timing import measure_interleaved_ms

SKLEARN_SCRIPT = """
import sys, pandas as pd
from sklearn.linear_model import ElasticNetCV
from sklearn.preprocessing import scale
table = pd.read_csv(sys.argv[1]).drop(columns=["Order", "PID"])
y, X = table.pop("SalePrice"), pd.get_dummies(table, dummy_na=True)
ElasticNetCV().fit(scale(X.fillna(X.mean())), scale(y))
"""
READ_CSV_SCRIPT = "import sys, polars; polars.read_csv(sys.argv[1]).to_numpy()"
POLARS_SCRIPT = """
import sys, polars, spectre
table = polars.read_csv(sys.argv[1])
spectre.cross_validate(table.drop("y").to_numpy(), table["y"].to_numpy(), standardize=True)
"""
MEMORY_SCRIPT = """
import resource, sys
from spectre.cli.main import main
main(["fit", sys.argv[1], "--target", "y"])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def time_python_commands(*argument_lists):
    """Return the minimum wall time, in seconds, of `python` with each list of arguments."""
    run_command = partial(subprocess.run, check=True, capture_output=True)
    functions = [partial(run_command, [sys.executable, *arguments]) for arguments in argument_lists]
    return [time_ms / 1e3 for time_ms in measure_interleaved_ms(functions)]


def write_numeric_csv(directory, row_count, column_count):
    """Write normal features and a target `y` of three of them, and return the file."""
    rng, file = np.random.default_rng(0), directory / "table.csv"
    values = rng.normal(size=(row_count, column_count + 1))
    values[:, -1] += values[:, 0] + values[:, 1] - values[:, 2]
    names = [*(f"x{index}" for index in range(column_count)), "y"]
    pl.from_numpy(values, names, orient="row").write_csv(file, float_precision=6)
    return file


def benchmark_small_csv(data_directory):
    """Compare `spectre fit` on ames.csv with an equivalent pandas and scikit-learn script."""
    if not (file := data_directory / "ames.csv").exists():
        print(f"Skipped: ames.csv is not in {data_directory}.")
        return
    spectre_seconds, script_seconds = time_python_commands(
        ["-m", "spectre", "fit", file, "--target", "SalePrice"], ["-c", SKLEARN_SCRIPT, file]
    )
    print(f"`spectre fit` takes {spectre_seconds:.1f} s and the script {script_seconds:.1f} s.")


def benchmark_large_csv(data_directory):
    """Compare `spectre fit` on a 1,000,000 × 100 CSV file with only loading it in Polars."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        file = write_numeric_csv(Path(temporary_directory), 1_000_000, 100)
        spectre_seconds, read_seconds = time_python_commands(
            ["-m", "spectre", "fit", file, "--target", "y"], ["-c", READ_CSV_SCRIPT, file]
        )
    print(
        f"`spectre fit` takes {spectre_seconds:.1f} s and loading alone {read_seconds:.1f} s, "
        f"a ratio of {spectre_seconds / read_seconds:.2f}×."
    )


def benchmark_wide_csv(data_directory):
    """Compare `spectre fit` on 200 rows with a script of Polars' reader and `cross_validate`."""
    print("| columns | `spectre fit` (s) | script (s) | ratio |\n|--:|--:|--:|--:|")
    for column_count in (2_000, 20_000, 200_000):
        with tempfile.TemporaryDirectory() as temporary_directory:
            file = write_numeric_csv(Path(temporary_directory), 200, column_count)
            seconds, script_seconds = time_python_commands(
                ["-m", "spectre", "fit", file, "--target", "y"], ["-c", POLARS_SCRIPT, file]
            )
        ratio = seconds / script_seconds
        print(f"| {column_count:,} | {seconds:.1f} | {script_seconds:.1f} | {ratio:.2f}× |")


def benchmark_many_levels(data_directory):
    """Measure `spectre fit` on 280,000 rows of four numbers and a column of 100,000 levels."""
    rng = np.random.default_rng(0)
    codes, (a, b, c, noise) = rng.permutation(280_000) % 100_000, rng.normal(size=(4, 280_000))
    y = a + rng.normal(size=100_000)[codes] + noise
    table = pl.DataFrame(
        {"store": [f"store {code:06}" for code in codes], "a": a, "b": b, "c": c, "y": y}
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        table.write_csv(file := Path(temporary_directory) / "table.csv", float_precision=4)
        start, megabytes = time.perf_counter(), file.stat().st_size / 1e6
        output = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, file], text=True)
    print(
        f"The file has {megabytes:.0f} MB. The command takes {time.perf_counter() - start:.0f} s, "
        f"and at most {int(output.split()[-1]) * 1024 / 1e6:.0f} MB of resident memory."
    )
