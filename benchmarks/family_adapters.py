"""The Python solvers on a `FamilyProblem`. Each path function returns its sparse coefficients."""

import os

import numpy as np
import scipy.sparse

from benchmarks import group_adapters
from benchmarks.family_problem import TWEEDIE_POWER

_POWERS = {"poisson": 1.0, "tweedie": TWEEDIE_POWER, "gamma": 2.0}
# scikit-learn's `newton-cd-gram` builds the Hessian of all coefficients.
_MAX_GRAM_SIZE = 3000
# glum always allocates that Hessian.
_MAX_GLUM_SIZE = 20_000


def list_settings(peer, problem):
    """Return the settings with which `peer` can solve `problem`."""
    if problem.group_sizes is not None:
        return group_adapters.list_settings(peer, problem)
    family, is_plain = problem.family, problem.weights is None and problem.offset is None
    has_gram = problem.output_count * problem.X.shape[1] <= _MAX_GRAM_SIZE
    is_supported, settings = {
        "glmnet": (family != "tweedie", ["naive"]),
        # adelie's multinomial penalty is always joint.
        "adelie": (family in ("binomial", "poisson", "cox"), ["serial", "parallel"]),
        "sklearn": (family != "cox", ["newton-cd-gram"] * has_gram + ["newton-cd"]),
        "skglm": (is_plain and family in ("binomial", "poisson", "cox"), ["default"]),
        "glum": (
            family in ("gamma", "tweedie") and problem.X.shape[1] <= _MAX_GLUM_SIZE,
            ["default"],
        ),
    }.get(peer, (False, []))
    return settings * is_supported


def _flatten_fit(coef, intercept):
    values = np.column_stack([np.atleast_2d(coef), np.atleast_1d(intercept)])
    return scipy.sparse.csr_matrix(values.reshape(1, -1))


def fit_sklearn_path(problem, alphas, l1_ratio, tol, setting):
    from sklearn import linear_model

    y, weights = problem.y, problem.weights
    options = {"l1_ratio": l1_ratio, "tol": tol, "max_iter": 10**4, "warm_start": True}
    options["solver"] = setting.split()[0]
    if problem.family in _POWERS:
        power = _POWERS[problem.family]
        estimator = linear_model.TweedieRegressor(power=power, link="log", **options)
        if problem.family != "tweedie":
            name = f"{problem.family.capitalize()}Regressor"
            estimator = getattr(linear_model, name)(**options)
        if problem.offset is not None:  # With a log link, an offset is equivalent to weights.
            y, weights = y * np.exp(-problem.offset), np.exp((2 - power) * problem.offset)
            alphas = alphas / weights.mean()
    else:
        estimator, alphas = linear_model.LogisticRegression(**options), alphas * len(y)
    fits = []
    for alpha in alphas:
        estimator.set_params(alpha=alpha).fit(problem.X, y, weights)
        fits.append(_flatten_fit(estimator.coef_, estimator.intercept_))
    return scipy.sparse.vstack(fits)


def fit_skglm_path(problem, alphas, l1_ratio, tol, setting):
    from skglm import datafits, penalties, solvers

    X, y, has_intercept = problem.X, problem.y, problem.family != "cox"
    datafit = {"binomial": datafits.Logistic, "poisson": datafits.Poisson, "cox": datafits.Cox}
    y = 2 * y - 1 if problem.family == "binomial" else y
    solver = solvers.ProxNewton(max_iter=1000, tol=tol, fit_intercept=has_intercept)
    coef, predictions, fits = np.zeros(X.shape[1] + has_intercept), np.zeros(len(y)), []
    for alpha in alphas:
        penalty = penalties.L1_plus_L2(alpha, l1_ratio)
        coef = solver.solve(X, y, datafit[problem.family](), penalty, coef, predictions)[0]
        fits.append(_flatten_fit(coef[: X.shape[1]], coef[-1] * has_intercept))
    return scipy.sparse.vstack(fits)


def fit_adelie_path(problem, alphas, l1_ratio, tol, setting):
    import adelie

    if "covariance" in setting:
        return group_adapters.fit_adelie_covariance_path(problem, alphas, tol)
    X, y = problem.X, problem.y
    if problem.family == "cox":
        glm = adelie.glm.cox(np.full(len(y), -1.0), *y.T.copy(), tie_method="breslow")
    else:
        glm = getattr(adelie.glm, problem.family)(y.copy())
    thread_count = os.cpu_count() if "parallel" in setting else 1
    build_matrix = adelie.matrix.sparse if scipy.sparse.issparse(X) else adelie.matrix.dense
    state = adelie.grpnet(
        build_matrix(X, n_threads=thread_count),
        glm,
        groups=None if problem.group_sizes is None else problem.group_starts[:-1],
        alpha=l1_ratio,
        offsets=problem.offset,
        lmda_path=alphas,
        tol=tol,
        irls_tol=tol,
        max_iters=10**8,
        early_exit=False,
        intercept=problem.family != "cox",
        n_threads=thread_count,
        progress_bar=False,
    )
    return scipy.sparse.hstack([state.betas, np.reshape(state.intercepts, (-1, 1))])


def fit_glum_path(problem, alphas, l1_ratio, tol, setting):
    import glum

    estimator = glum.GeneralizedLinearRegressor(
        family=glum.TweedieDistribution(_POWERS[problem.family]),
        link="log",
        alpha=list(alphas),
        alpha_search=True,
        l1_ratio=l1_ratio,
        gradient_tol=tol,
        max_iter=10**4,
    ).fit(problem.X, problem.y, problem.weights, problem.offset)
    values = np.column_stack([estimator.coef_path_, estimator.intercept_path_])
    return scipy.sparse.csr_matrix(values)


PATH_FUNCTIONS = {
    "sklearn": fit_sklearn_path,
    "skglm": fit_skglm_path,
    "adelie": fit_adelie_path,
    "glum": fit_glum_path,
}


def fit_fold(peer, problem, path_arguments, fold_id):
    """Return the test loss per alpha of one fold, or the full-data path if `fold_id` is None."""
    overrides = {} if problem.group_sizes is None else group_adapters.PATH_FUNCTIONS
    fit_path = (PATH_FUNCTIONS | overrides)[peer]
    if fold_id is None:
        return fit_path(problem, *path_arguments)
    is_test = problem.fold_ids == fold_id
    coef = fit_path(problem.select_rows(np.flatnonzero(~is_test)), *path_arguments)
    return problem.select_rows(np.flatnonzero(is_test)).compute_losses(coef)


def flatten_fits(fits):
    """Return Spectre's `fits` as the coefficients of a `FamilyProblem`."""
    return scipy.sparse.vstack([_flatten_fit(fit.coef, fit.intercept) for fit in fits]).tocsr()
