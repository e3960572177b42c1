"""Write reference.json: `python -m tests.families.write_reference [RSCRIPT]`, with glmnet 5.0."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse

from tests.families.oracle import load_family_dataset

# The family of each dataset, and the alphas at which glmnet fits it with `l1_ratio=0.5`.
GLMNET_CASES = {
    "golub": ("binomial", [0.3, 0.1]),
    "spam": ("binomial", [0.05, 0.002]),
    "we8there": ("binomial", [0.12, 0.07]),
    "srbct": ("multinomial", [0.4, 0.15]),
    "bikeshare": ("poisson", [10.0, 0.5]),
    "car_claims": ("poisson", [0.004, 0.0005]),
    "car_severity": ("gamma", [0.05, 0.01]),
    "sorlie": ("cox", [0.3, 0.15]),
    "flchain": ("cox", [0.05, 0.002]),
    "cgd": ("cox", [0.1, 0.02]),
}
# The datasets that `coxph` fits without a penalty, on their first features, with these weights.
COXPH_DATASETS, COXPH_FEATURE_COUNT = ["cgd", "flchain", "sorlie"], 4
REFERENCE_FILE = Path(__file__).with_name("reference.json")


def get_coxph_weights(row_count):
    return 1.0 + np.arange(row_count) % 3


def run_r(executable, task, X, y, options):
    """Run `task` of reference.R on the arrays, and return its numbers by name."""
    X = X.toarray() if scipy.sparse.issparse(X) else X
    with tempfile.TemporaryDirectory() as directory:
        for name, values in {"X": X, "y": y, "n": [len(X)], **options}.items():
            np.asarray(values, "<f8").T.tofile(Path(directory, name))
        command = [executable, Path(__file__).with_name("reference.R"), directory, *task]
        lines = subprocess.check_output(command, text=True).splitlines()
    return {name: list(map(float, values)) for name, *values in map(str.split, lines)}


if __name__ == "__main__":
    executable, results = [*sys.argv[1:], "Rscript"][0], {}
    for name, (family, alphas) in GLMNET_CASES.items():
        X, y, options = load_family_dataset(name)
        for ties in ("efron", "breslow") if family == "cox" else ("efron",):
            task = "glmnet", family, ties
            results[f"glmnet {name} {ties}"] = run_r(
                executable, task, X, y, options | {"alphas": alphas}
            )
    for name in COXPH_DATASETS:
        X, y, options = load_family_dataset(name)
        options["weights"] = get_coxph_weights(len(y))
        for ties in ("efron", "breslow"):
            task = "coxph", "cox", ties
            results[f"coxph {name} {ties}"] = run_r(
                executable, task, X[:, :COXPH_FEATURE_COUNT], y, options
            )
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    REFERENCE_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
