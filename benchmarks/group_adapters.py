"""The peers' group lasso on a `FamilyProblem` with `group_sizes`, at `l1_ratio=1`."""

import numpy as np
import scipy.sparse


def list_settings(peer, problem):
    """Return the settings with which `peer` can solve `problem`."""
    is_gaussian, is_tall = problem.family == "gaussian", problem.X.shape[0] > problem.X.shape[1]
    return {
        "adelie": ["serial", "parallel"] + ["covariance"] * (is_gaussian and is_tall),
        "skglm": ["default"] * (problem.family != "cox"),
        "celer": ["keep", "prune"] * is_gaussian,
    }.get(peer, [])


def _append_intercepts(problem, coef):
    """Return Gaussian `coef` (n_alphas, n_features) with its optimal intercepts."""
    intercepts = problem.y.mean() - coef @ problem.X.mean(axis=0)
    return scipy.sparse.hstack([scipy.sparse.csr_matrix(coef), intercepts[:, None]])


def fit_adelie_covariance_path(problem, alphas, tol):
    import adelie

    X, row_count = problem.X - problem.X.mean(axis=0), len(problem.y)
    state = adelie.gaussian_cov(
        np.asfortranarray(X.T @ X / row_count),
        problem.y @ X / row_count,
        groups=problem.group_starts[:-1],
        lmda_path=alphas,
        tol=tol,
        max_iters=10**8,
        early_exit=False,
        progress_bar=False,
    )
    return _append_intercepts(problem, state.betas)


def fit_celer_path(problem, alphas, l1_ratio, tol, setting):
    import celer

    coef = celer.celer_path(
        problem.X - problem.X.mean(axis=0),
        problem.y - problem.y.mean(),
        "grouplasso",
        alphas=alphas,
        groups=problem.group_sizes.tolist(),
        weights=np.sqrt(problem.group_sizes),
        tol=tol,
        max_iter=1000,
        prune="prune" in setting,
    )[1]
    return _append_intercepts(problem, coef.T)


def fit_skglm_path(problem, alphas, l1_ratio, tol, setting):
    from skglm import datafits, penalties, solvers

    X, y = problem.X, 2 * problem.y - 1 if problem.family == "binomial" else problem.y
    groups = problem.group_starts.astype(np.int32), np.arange(X.shape[1], dtype=np.int32)
    datafit_class, solver_class = {
        "gaussian": (datafits.QuadraticGroup, solvers.GroupBCD),
        "binomial": (datafits.LogisticGroup, solvers.GroupProxNewton),
        "poisson": (datafits.PoissonGroup, solvers.GroupProxNewton),
    }[problem.family]
    solver = solver_class(max_iter=1000, tol=tol, fit_intercept=True)
    coef, predictions, fits = np.zeros(X.shape[1] + 1), np.zeros(len(y)), []
    for alpha in alphas:
        penalty = penalties.WeightedGroupL2(alpha, np.sqrt(problem.group_sizes), *groups)
        coef = solver.solve(X, y, datafit_class(*groups), penalty, coef, predictions)[0]
        predictions = X @ coef[:-1] + coef[-1]
        fits.append(scipy.sparse.csr_matrix(coef))
    return scipy.sparse.vstack(fits)


PATH_FUNCTIONS = {"celer": fit_celer_path, "skglm": fit_skglm_path}
