"""`ElasticNetCV` and `LassoCV`, with scikit-learn's alpha grid, folds and unweighted mean error."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.model_selection import check_cv

from spectre.alpha_grid import build_alpha_grid, count_alphas, validate_alphas
from spectre.data.folds import build_folds_from_splits
from spectre.data.sources import ArraySource
from spectre.inputs import scalars
from spectre.inputs.options import fill_docstring
from spectre.results.cross_validation import RULES
from spectre.results.path import warn_if_unconverged
from spectre.runtime import progress
from spectre.runtime.threads import limit_blas_threads
from spectre.runtime.types import FloatArray
from spectre.selection.fold_models import FoldModels
from spectre.selection.grid_search import CrossValidationRun, search_grid
from spectre.sklearn.base import (
    RULE_DOCS,
    SHARED_ATTRIBUTE_DOCS,
    SHARED_PARAMETER_DOCS,
    BaseElasticNet,
)
from spectre.sklearn.routing import SplitterRoutingMixin
from spectre.solver.problem import PenalizedProblem
from spectre.tables.frames import collect_table

# scikit-learn's value for every alpha when no feature can enter, as with a constant target.
_DEGENERATE_ALPHA = float(np.finfo(np.float64).resolution)

_PARAMETER_DOCS = f"""\
eps : float, default=1e-3
    Ratio of the smallest to the largest alpha, if `alphas` is an int.
alphas : int or array-like of shape (n_alphas,), default=100
    Candidate penalty strengths, or the length of a log-spaced grid of them.
cv : int, splitter or iterable of (train, test) indices, default=None
    Cross-validation splits. An int is a number of unshuffled folds, and None means 5.
{RULE_DOCS}
{SHARED_PARAMETER_DOCS}
verbose, n_jobs
    Ignored. The number of threads follows the BLAS setting."""

_ATTRIBUTE_DOCS = f"""\
alpha_, l1_ratio_, relax_ : float
    The selected hyperparameters.
alphas_ : ndarray of shape (n_alphas,) or (n_l1_ratios, n_alphas)
    The alpha grid, in decreasing order.
mse_path_ : ndarray of shape (n_alphas, n_folds) or (n_l1_ratios, n_alphas, n_folds)
    Mean squared error on each test set. NaN where `max_features` truncated a path.
{SHARED_ATTRIBUTE_DOCS}"""


@dataclass(repr=False, eq=False, kw_only=True)
class _BaseElasticNetCV(SplitterRoutingMixin, BaseElasticNet):
    """Base class of `ElasticNetCV` and `LassoCV`."""

    eps: float = 1e-3
    alphas: Any = 100
    cv: Any = None
    rule: str = "min"
    precompute: Any = "auto"
    verbose: int = 0
    n_jobs: int | None = None

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, **params: Any
    ) -> Self:
        """Select the hyperparameters with the lowest mean error over the folds, and refit.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, n_features)
            Training data.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Target values.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative sample weights, for both fitting and scoring.
        groups : array-like of shape (n_samples,), default=None
            Group labels for the splitter.
        **params : dict
            Further metadata for the splitter. Requires `enable_metadata_routing=True`.

        Returns
        -------
        self
            The fitted estimator.
        """
        split_params = self._route_split_params(sample_weight, groups, params)
        l1_ratios = scalars.validate_fraction_list("l1_ratio", self.l1_ratio)
        alphas, eps = validate_alphas(self.alphas), scalars.validate_positive("eps", self.eps)
        X, rule = collect_table(X), scalars.validate_choice("rule", self.rule, RULES)
        rows, settings = self._validate_inputs(X, y, sample_weight, allow_relax_list=True)
        if rows.y.shape[1] == 1:
            rows = replace(rows, metadata=replace(rows.metadata, is_single_output=True))

        mse_paths = {}

        def record_run(run: CrossValidationRun) -> None:
            warn_if_unconverged(run.build_paths(rows.metadata), settings.tol)
            mse_paths[run.l1_ratio] = run.fold_errors[..., 0].T

        with limit_blas_threads(), progress.show_progress(settings.progress):
            splits = check_cv(self.cv).split(
                rows.X, rows.metadata.restore_output_shape(rows.y), **split_params
            )
            source = ArraySource(rows, settings.intercept, build_folds_from_splits(splits, rows))
            fold_models = FoldModels(source, settings, count_alphas(alphas))
            fold_models.fold_weights = np.ones(fold_models.fold_count)
            build_grid = partial(_build_sklearn_grid, alphas, eps)
            best_run, curves = search_grid(
                fold_models, settings, l1_ratios, build_grid, finish_run=record_run
            )
        alpha = best_run.alphas.item(best_run.curve.select_alpha_indices(rule).item())
        # The search has applied `max_features`. The more precise refit may exceed it marginally.
        refit_settings = replace(settings, relax=best_run.relax, max_features=None)
        self._fit_at_alpha(X, source, alpha, best_run.l1_ratio, refit_settings)
        self.alpha_, self.l1_ratio_, self.relax_ = alpha, best_run.l1_ratio, best_run.relax
        grids = [curves[l1_ratio].alphas for l1_ratio in l1_ratios]
        if isinstance(alphas, int) and len(l1_ratios) > 1:
            self.alphas_ = _stack_padded(grids)
        else:
            self.alphas_ = max(grids, key=len)
        self.mse_path_ = _stack_padded([mse_paths[l1_ratio] for l1_ratio in l1_ratios]).squeeze()
        return self


def _build_sklearn_grid(
    alphas: int | FloatArray, eps: float, problem: PenalizedProblem
) -> FloatArray:
    """Return scikit-learn's decreasing alpha grid, or Spectre's for ridge, where it has none."""
    if not isinstance(alphas, int):
        return np.sort(alphas)[::-1]
    if not problem.penalty.l1_weights.any():
        return build_alpha_grid(alphas, problem)
    if not (max_alpha := problem.max_alpha):
        return np.full(alphas, _DEGENERATE_ALPHA)
    return max_alpha * np.geomspace(1, eps, alphas)


def _stack_padded(arrays: list[FloatArray]) -> FloatArray:
    """Stack `arrays` along a new axis, padding with NaN those that `max_features` truncated."""
    stack = np.full((len(arrays), *max(array.shape for array in arrays)), np.nan)
    for row, array in zip(stack, arrays, strict=True):
        row[: len(array)] = array
    return stack


@fill_docstring(parameters=_PARAMETER_DOCS, attributes=_ATTRIBUTE_DOCS)
@dataclass(repr=False, eq=False, kw_only=True)
class ElasticNetCV(_BaseElasticNetCV):
    """Elastic net tuned by cross-validation: a replacement for scikit-learn's `ElasticNetCV`.

    Parameters
    ----------
    l1_ratio : float or list of float, default=0.5
        Candidate weights of the L1 term in the penalty, from 0 (ridge) to 1 (lasso).
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import make_regression
    >>> from spectre.sklearn import ElasticNetCV
    >>> X, y = make_regression(n_features=20, n_informative=2, noise=1, random_state=0)
    >>> ElasticNetCV(l1_ratio=[0.5, 0.9]).fit(X, y).l1_ratio_
    0.9
    """

    l1_ratio: Any = 0.5


@fill_docstring(parameters=_PARAMETER_DOCS, attributes=_ATTRIBUTE_DOCS)
class LassoCV(_BaseElasticNetCV):
    """Lasso tuned by cross-validation: `ElasticNetCV` with `l1_ratio=1`.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import make_regression
    >>> from spectre.sklearn import LassoCV
    >>> X, y = make_regression(n_features=20, n_informative=2, noise=1, random_state=0)
    >>> LassoCV(alphas=[0.1, 10, 100]).fit(X, y).alpha_
    0.1
    """

    l1_ratio = 1.0
