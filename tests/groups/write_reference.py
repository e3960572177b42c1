"""Write one peer's part of reference.json: `PYTHON tests/groups/write_reference.py adelie|skglm`.

`PYTHON` is that of the peer's environment, such as `.bench/adelie/bin/python`.
"""

import json
import sys
from pathlib import Path

import numpy as np

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
REFERENCE_FILE = Path(__file__).with_name("reference.json")
# The dataset, the family, `within_group_ratio` and the alphas, at `l1_ratio=1`.
CASES = [
    ("birthwt", "gaussian", 0.0, [0.1, 0.05, 0.005]),
    ("birthwt", "gaussian", 0.5, [0.1, 0.03]),
    ("birthwt", "binomial", 0.0, [0.05, 0.01]),
    ("bardet", "gaussian", 0.0, [0.03, 0.01]),
    ("bardet", "gaussian", 0.5, [0.03, 0.01]),
    ("bikeshare", "poisson", 0.0, [15.0, 2.0]),
    ("flchain", "cox", 0.0, [0.03, 0.003]),
]


def load_case(name, family):
    """Return the raw `X`, `y` and the group labels."""
    with np.load(DATA_DIRECTORY / f"{name}.npz") as data:
        if family == "cox":
            return data["X"], np.column_stack([data["time"], data["status"]]), data["groups"]
        return data["X"], 1.0 * data["y_binary" if family == "binomial" else "y"], data["groups"]


def fit_adelie(X, y, starts, family, ratio, alphas):
    import adelie

    if ratio:
        return None
    if family == "cox":
        glm = adelie.glm.cox(np.full(len(y), -1.0), *y.T.copy(), tie_method="efron")
    else:
        glm = getattr(adelie.glm, family)(y.copy())
    options = {"tol": 1e-16, "irls_tol": 1e-16, "max_iters": 10**8, "progress_bar": False}
    state = adelie.grpnet(
        X,
        glm,
        groups=starts[:-1],
        lmda_path=np.array(alphas),
        intercept=family != "cox",
        early_exit=False,
        **options,
    )
    return state.betas.toarray()


def fit_skglm(X, y, starts, family, ratio, alphas):
    from skglm import datafits, penalties, solvers

    if family == "cox":
        return None
    groups = starts.astype(np.int32), np.arange(X.shape[1], dtype=np.int32)
    datafit_class, solver_class = {
        "gaussian": (datafits.QuadraticGroup, solvers.GroupBCD),
        "binomial": (datafits.LogisticGroup, solvers.GroupProxNewton),
        "poisson": (datafits.PoissonGroup, solvers.GroupProxNewton),
    }[family]
    # skglm's sparse-group penalty takes no intercept, so a Gaussian target is centered instead.
    target = {"gaussian": y - y.mean(), "binomial": 2 * y - 1}.get(family, y)
    weights, coefs = np.sqrt(np.diff(starts)), []
    for alpha in alphas:
        solver = solver_class(max_iter=1000, tol=1e-10, fit_intercept=family != "gaussian")
        penalty = penalties.WeightedGroupL2(alpha, weights, *groups)
        if ratio:
            solver.ws_strategy = "fixpoint"
            l1_weights = np.full(X.shape[1], ratio)
            penalty = penalties.WeightedL1GroupL2(alpha, (1 - ratio) * weights, l1_weights, *groups)
        coefs.append(solver.solve(X, target, datafit_class(*groups), penalty)[0][: X.shape[1]])
    return np.array(coefs)


if __name__ == "__main__":
    peer = sys.argv[1]
    results = json.loads(REFERENCE_FILE.read_text()) if REFERENCE_FILE.exists() else {}
    for name, family, ratio, alphas in CASES:
        X, y, labels = load_case(name, family)
        standardized = np.asfortranarray((X - X.mean(axis=0)) / X.std(axis=0))
        starts = np.cumsum([0, *np.bincount(labels)])
        fit_peer = {"adelie": fit_adelie, "skglm": fit_skglm}[peer]
        if (coef := fit_peer(standardized, y, starts, family, ratio, alphas)) is not None:
            results[f"{peer} {name} {family} {ratio}"] = coef.round(9).tolist()
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(results.items()))
    REFERENCE_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
