"""`LogisticRegressionCV`, with scikit-learn's grid, folds and scorers."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv

from spectre.alpha_grid import validate_alphas
from spectre.data.folds import build_folds_from_splits
from spectre.data.sources import ArraySource
from spectre.fitting import build_problem, relax_solutions, solve_grid
from spectre.inputs import scalars
from spectre.inputs.options import Settings, fill_docstring
from spectre.results.cross_validation import RULES, ErrorCurve
from spectre.results.path import Path, warn_if_unconverged
from spectre.runtime import progress
from spectre.runtime.threads import limit_blas_threads, run_parallel
from spectre.runtime.types import FloatArray
from spectre.selection.fold_models import FoldModels
from spectre.selection.grid_search import estimate_parallel_cost
from spectre.sklearn.base import RULE_DOCS
from spectre.sklearn.logistic import (
    LOGISTIC_ATTRIBUTE_DOCS,
    LOGISTIC_PARAMETER_DOCS,
    UNSET,
    BaseLogistic,
    LogisticRegression,
    invert_strength,
)
from spectre.sklearn.routing import SplitterRoutingMixin
from spectre.tables.frames import collect_table


@fill_docstring(
    rule=RULE_DOCS, parameters=LOGISTIC_PARAMETER_DOCS, attributes=LOGISTIC_ATTRIBUTE_DOCS
)
@dataclass(repr=False, eq=False, kw_only=True)
class LogisticRegressionCV(SplitterRoutingMixin, BaseLogistic):
    """Logistic regression tuned by cross-validation: a replacement for scikit-learn's.

    Parameters
    ----------
    alphas : int or array-like of shape (n_alphas,), default=10
        Candidates for the `alpha` of `LogisticRegression`, or the length of a log-spaced grid
        from 1e4 to 1e-4.
    Cs : int or array-like of shape (n_alphas,), optional
        If set, it replaces `alphas` by `1 / Cs`.
    l1_ratios : list of float, default=(0.0,)
        Candidate weights of the L1 term in the penalty, from 0 (ridge) to 1 (lasso).
    cv : int, splitter or iterable of (train, test) indices, default=None
        Cross-validation splits. An int is a number of stratified folds, and None means 5.
    scoring : str or callable, default=None
        A scorer of scikit-learn, to maximize. None is the accuracy.
    {rule}
    refit : bool, default=True
        Whether to refit on all rows. Otherwise the best fits of the folds are averaged.
    {parameters}
    n_jobs, use_legacy_attributes
        Ignored. The number of threads follows the BLAS setting.

    Attributes
    ----------
    alpha_, l1_ratio_, C_ : float
        The selected hyperparameters.
    alphas_, Cs_, l1_ratios_ : ndarray
        The candidates.
    scores_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas)
        The score on each test set.
    coefs_paths_ : ndarray of shape (n_folds, n_l1_ratios, n_alphas, len(coef_), n_dof)
        The coefficients of each fold, followed by the intercept if one is fitted.
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from spectre.sklearn import LogisticRegressionCV
    >>> X, y = load_iris(return_X_y=True)
    >>> LogisticRegressionCV(l1_ratios=[0.5, 1]).fit(X, y).score(X, y) > 0.95
    True
    """

    alphas: Any = 10
    Cs: Any = UNSET
    l1_ratios: Any = (0.0,)
    cv: Any = None
    scoring: Any = None
    rule: str = "min"
    refit: bool = True
    n_jobs: int | None = None
    use_legacy_attributes: Any = UNSET

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, **params: Any
    ) -> Self:
        """Select the hyperparameters with the highest mean score over the folds.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, n_features)
            Training data.
        y : array-like of shape (n_samples,)
            Class labels.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative sample weights.
        groups, **params
            Metadata for the splitter, as in `ElasticNetCV.fit`.

        Returns
        -------
        self
            The fitted estimator.
        """
        split_params = self._route_split_params(sample_weight, groups, params)
        alphas, refit = self._build_grid(), scalars.validate_bool("refit", self.refit)
        if (rule := scalars.validate_choice("rule", self.rule, RULES)) != "min" and not refit:
            raise ValueError(
                f"rule={rule!r} selects one alpha for all folds, so it needs refit=True."
            )
        l1_ratios = np.array(scalars.validate_fraction_list("l1_ratios", self.l1_ratios))
        X, scorer = collect_table(X), get_scorer(self.scoring or "accuracy")
        rows, settings, classes = self._validate_inputs(X, y, sample_weight)
        class_indices = rows.get_class_indices()
        splits = check_cv(self.cv, class_indices, classifier=True).split(
            rows.X, class_indices, **split_params
        )
        source = ArraySource(rows, settings.intercept, build_folds_from_splits(splits, rows))
        with limit_blas_threads(), progress.show_progress(settings.progress):
            fold_models = FoldModels(source, settings, len(alphas))
            tasks = list(product(range(fold_models.fold_count), l1_ratios.tolist()))
            cost = estimate_parallel_cost(fold_models.full_model, len(tasks) * len(alphas))
            paths = run_parallel(
                partial(_solve_fold, fold_models, source, settings, alphas), tasks, cost
            )
        warn_if_unconverged(paths, settings.tol)

        estimator, scores, coefs = LogisticRegression(), [], []
        for (fold, _), path in zip(tasks, paths, strict=True):
            test_indices = source.folds.test_indices[fold]
            test_rows, labels = rows.select_rows(test_indices), classes[class_indices][test_indices]
            options = {} if rows.weights is None else {"sample_weight": test_rows.weights}
            for fit in path:
                estimator._store_fit(fit, classes)
                scores.append(scorer(estimator, test_rows.X, labels, **options))
                coefs.append(np.column_stack([estimator.coef_, estimator.intercept_]))
        shape = fold_models.fold_count, len(l1_ratios), len(alphas)
        score_table, coef_table = (
            np.reshape(scores, shape),
            np.reshape(coefs, (*shape, *coefs[0].shape)),
        )
        # Of equal scores, the first alpha wins.
        totals = score_table.sum(axis=0, keepdims=True) if refit else score_table
        best = totals.transpose(0, 2, 1).reshape(len(totals), -1).argmax(axis=1)
        alpha_indices, ratio_indices = np.divmod(best, len(l1_ratios))
        if rule == "1se":
            errors = -score_table[:, ratio_indices.item(), :, None]
            curve = ErrorCurve.from_fold_errors(alphas, errors, np.ones(len(errors)), 1.0)
            alpha_indices = curve.select_alpha_indices(rule)
        alpha, l1_ratio = (
            float(alphas[alpha_indices].mean()),
            float(l1_ratios[ratio_indices].mean()),
        )
        if refit:
            mean_alpha = alpha / rows.row_weights.sum()
            self._store_fit(
                self._solve_source(X, source, mean_alpha, l1_ratio, settings)[0], classes
            )
        else:
            self._record_features(X)
            mean = coef_table[np.arange(len(best)), ratio_indices, alpha_indices].mean(axis=0)
            self.coef_, self.intercept_, self.classes_ = mean[:, :-1], mean[:, -1], classes
            self.dual_gap_ = np.inf  # An average is not the optimum of any objective.
        self.alpha_, self.l1_ratio_, self.alphas_, self.l1_ratios_ = (
            alpha,
            l1_ratio,
            alphas,
            l1_ratios,
        )
        with np.errstate(divide="ignore"):
            self.C_, self.Cs_ = float(np.divide(1, alpha)), 1 / alphas
        self.scores_, self.n_iter_ = score_table, np.ones(shape, np.int32)
        self.coefs_paths_ = coef_table if settings.intercept else coef_table[..., :-1]
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute `scoring` for the rows `X` with the labels `y`."""
        options = {} if sample_weight is None else {"sample_weight": sample_weight}
        return float(get_scorer(self.scoring or "accuracy")(self, X, y, **options))

    def _build_grid(self) -> FloatArray:
        alphas = self.alphas
        if isinstance(self.Cs, Integral):
            alphas = self.Cs
        elif not (isinstance(self.Cs, str) and self.Cs == UNSET):
            alphas = [invert_strength("Cs", value) for value in self.Cs]
        alphas = validate_alphas(alphas)
        return np.logspace(4, -4, alphas) if isinstance(alphas, int) else alphas


def _solve_fold(
    fold_models: FoldModels,
    source: ArraySource,
    settings: Settings,
    alphas: FloatArray,
    task: tuple[int, float],
) -> Path:
    (fold, l1_ratio), settings = task, replace(settings, max_features=None)
    model = fold_models.build_train_model(fold)
    grid = alphas / model.statistics.total_weight
    problem = build_problem(model, settings, l1_ratio, grid)
    (blocks,) = relax_solutions(problem, solve_grid(problem, grid, settings)[1], [settings.relax])
    return Path(grid, l1_ratio, settings.relax, blocks, model.statistics, source.metadata)
