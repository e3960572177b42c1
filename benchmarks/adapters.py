"""A common calling convention for the Python solvers.

Each path function returns `coef` of shape (n_alphas, n_features) and does not modify its input.
Imports are local, because each library is installed in a separate environment.
"""

import multiprocessing

import numpy as np
import scipy.sparse

from benchmarks import family_adapters
from benchmarks.family_problem import FamilyProblem

# Forked processes inherit these arguments of `_fit_fold`, which avoids pickling the data.
_fold_arguments = []


def _fit_estimator(estimator, X, y, weights=None):
    return (estimator.fit(X, y) if weights is None else estimator.fit(X, y, weights)).coef_[None]


def _center_data(X, y, weights=None):
    """Return centered `X` and `y`, and extra options, for a path function with no intercept.

    Sparse `X` is centered implicitly, through the `X_offset` option.
    """
    normalized_weights = None if weights is None else weights / weights.mean()
    X_mean = X.mean(axis=0) if weights is None else normalized_weights @ X / len(y)
    X_mean = np.asarray(X_mean).ravel()
    y = y - np.average(y, 0, weights)
    if scipy.sparse.issparse(X):
        options = {"X_offset": X_mean, "X_scale": np.ones(len(X_mean))}
        return X, y, options if weights is None else options | {"sample_weight": normalized_weights}
    X = X - X_mean
    if normalized_weights is not None:
        X *= np.sqrt(normalized_weights)[:, None]
        y *= np.sqrt(normalized_weights)
    return X, y, {}


def _fit_ridge_path(X, y, alphas, tol, solver, weights):
    """Fit all `alphas` in one `Ridge` call, with one copy of `y` per alpha."""
    from sklearn.linear_model import Ridge

    weight_sum = len(y) if weights is None else weights.sum()
    estimator = Ridge(alphas * weight_sum, solver=solver, tol=tol)
    return estimator.fit(X, np.tile(y[:, None], len(alphas)), weights).coef_


def fit_sklearn_path(X, y, alphas, l1_ratio, tol, setting, weights=None):
    from sklearn.linear_model import ElasticNet, enet_path

    if "ridge" in setting:
        return _fit_ridge_path(X, y, alphas, tol, setting.split()[1], weights)
    options = {
        "l1_ratio": l1_ratio,
        "tol": tol,
        "max_iter": 10**6,
        "precompute": "gram" in setting,
        "selection": "random" if "random" in setting else "cyclic",
        "random_state": 0,
    }
    if len(alphas) == 1:
        return _fit_estimator(ElasticNet(alphas[0], **options), X, y, weights)
    X, y, centering_options = _center_data(X, y, weights)
    coef = enet_path(X, y, alphas=alphas, copy_X=False, **options, **centering_options)[1]
    return np.moveaxis(coef, -1, 0)


def fit_celer_path(X, y, alphas, l1_ratio, tol, setting):
    import celer

    options = {"l1_ratio": l1_ratio, "tol": tol, "max_iter": 1000, "prune": "prune" in setting}
    if len(alphas) == 1:
        return _fit_estimator(celer.ElasticNet(alphas[0], **options), X, y)
    X, y, centering_options = _center_data(X, y)
    return celer.celer_path(X, y, "lasso", alphas=alphas, **options, **centering_options)[1].T


def fit_skglm_path(X, y, alphas, l1_ratio, tol, setting):
    import skglm

    estimator = skglm.ElasticNet(alphas[0], l1_ratio, tol=tol, max_iter=1000)
    if len(alphas) == 1:
        return _fit_estimator(estimator, X, y)
    return estimator.path(X, y, alphas)[1][:-1].T


def fit_adelie_path(X, y, alphas, l1_ratio, tol, setting, weights=None):
    import os

    import adelie

    thread_count = os.cpu_count() if "parallel" in setting else 1
    build_matrix = adelie.matrix.sparse if scipy.sparse.issparse(X) else adelie.matrix.dense
    state = adelie.grpnet(
        build_matrix(X, n_threads=thread_count),
        adelie.glm.gaussian(y, weights=None if weights is None else weights / weights.sum()),
        alpha=l1_ratio,
        lmda_path=alphas,
        tol=tol,
        max_iters=10**8,
        early_exit=False,
        n_threads=thread_count,
        progress_bar=False,
    )
    return state.betas


PATH_FUNCTIONS = {
    "sklearn": fit_sklearn_path,
    "celer": fit_celer_path,
    "skglm": fit_skglm_path,
    "adelie": fit_adelie_path,
}


def run_peer(peer, problem, task, alphas, l1_ratio, tol, setting):
    """Run `task` with `peer` and return `coef` for the full data.

    The "cv" task also fits and scores one path per fold.
    """
    _fold_arguments[:] = [peer, problem, (alphas, l1_ratio, tol, setting)]
    if task != "cv":
        return _fit_fold(None)
    from joblib import Parallel, delayed
    from threadpoolctl import threadpool_limits

    fold_ids = [None, *np.unique(problem.fold_ids)]
    backend = next((name for name in ("threading", "multiprocessing") if name in setting), None)
    if backend is None:
        return [_fit_fold(fold_id) for fold_id in fold_ids][0]  # noqa: RUF015
    if backend == "multiprocessing":
        backend = multiprocessing.get_context("fork")
    with threadpool_limits(1):
        parallel = Parallel(-1, backend=backend, batch_size=1)
        return parallel(delayed(_fit_fold)(fold_id) for fold_id in fold_ids)[0]


def _fit_fold(fold_id):
    """Return the test MSE per alpha of one fold, or the full-data `coef` if `fold_id` is None."""
    peer, problem, path_arguments = _fold_arguments
    X, y = problem.X, problem.y
    if isinstance(problem, FamilyProblem):
        return family_adapters.fit_fold(peer, problem, path_arguments, fold_id)
    if fold_id is None:
        options = {} if problem.weights is None else {"weights": problem.weights}
        return PATH_FUNCTIONS[peer](X, y, *path_arguments, **options)
    train_indices = np.flatnonzero(problem.fold_ids != fold_id)
    test_indices = np.flatnonzero(problem.fold_ids == fold_id)
    X_train = problem.select_rows(train_indices).X
    coef = PATH_FUNCTIONS[peer](X_train, y[train_indices], *path_arguments)
    coef = coef.toarray() if scipy.sparse.issparse(coef) else coef
    intercept = y[train_indices].mean() - coef @ np.asarray(X_train.mean(axis=0)).ravel()
    return ((X[test_indices] @ coef.T + intercept - y[test_indices, None]) ** 2).mean(axis=0)


def run_spectre(problem, task, alphas, l1_ratio, **options):
    """Run `task` with Spectre and return a getter of `coef`, to be called after timing ends."""
    import spectre

    X, y, options = problem.X, problem.y, problem.options | options | {"l1_ratio": l1_ratio}
    if task == "fit":
        fits = [spectre.fit(X, y, alphas[0], **options)]
    elif task == "cv":
        fits = spectre.cross_validate(X, y, alphas, folds=problem.fold_ids, **options).path
    else:
        fits = spectre.fit_path(X, y, alphas, **options)
    if isinstance(problem, FamilyProblem):
        return lambda: family_adapters.flatten_fits(fits)
    return lambda: fits[0].coef[None] if task == "fit" else fits.coef
