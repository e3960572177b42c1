"""`CoxRegressor`, which follows the conventions of scikit-survival."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spectre.data.sources import ArraySource
from spectre.inputs import scalars
from spectre.inputs.options import Settings, fill_docstring
from spectre.inputs.rows import ValidatedRows
from spectre.inputs.targets import to_survival_columns
from spectre.runtime.types import FloatArray
from spectre.selection.concordance import compute_concordance
from spectre.sklearn.base import BaseLinearEstimator, format_parameter_docs
from spectre.tables.frames import collect_table


@dataclass(frozen=True)
class StepFunction:
    """A function that is `initial_value` before `x[0]`, and `y[i]` from `x[i]` until `x[i + 1]`."""

    x: FloatArray
    y: FloatArray
    initial_value: float

    def __call__(self, times: Any) -> Any:
        return np.append(self.initial_value, self.y)[self.x.searchsorted(times, "right")]


def _add_events(y: Any) -> Any:
    """Return `y` as columns. A vector holds the times of events, none of them censored."""
    y = to_survival_columns(y)
    return np.column_stack([y, np.ones(len(y))]) if np.ndim(y) == 1 else y


@fill_docstring(parameters=format_parameter_docs(BaseLinearEstimator))
@dataclass(repr=False, eq=False, kw_only=True)
class CoxRegressor(BaseLinearEstimator):
    """The elastic-net Cox model, with the objective of `spectre.fit`.

    Parameters
    ----------
    alpha : float, default=0.01
        Penalty strength, as in scikit-survival's `CoxnetSurvivalAnalysis`.
    l1_ratio : float, default=0.5
        Weight of the L1 term in the penalty, from 0 (ridge) to 1 (lasso).
    ties : "breslow" or "efron", default="breslow"
        The partial likelihood of events that share a time.
    {parameters}

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        Coefficients.
    unique_times_ : ndarray of shape (n_times,)
        The distinct times of the training data.
    dual_gap_, n_features_in_, feature_names_in_
        As in `ElasticNet`.

    Examples
    --------
    >>> import numpy as np
    >>> from spectre.sklearn import CoxRegressor
    >>> y = np.array([(True, 1.0), (True, 2.0), (False, 3.0)], [("event", bool), ("time", float)])
    >>> X = [[2.0], [1.0], [0.0]]
    >>> CoxRegressor().fit(X, y).score(X, y)
    1.0
    """

    alpha: float = 0.01
    l1_ratio: float = 0.5
    ties: str = "breslow"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, n_features)
            Training data.
        y : array-like of shape (n_samples,)
            A structured array of event and time; the columns of `spectre.fit`; or event times.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative sample weights.

        Returns
        -------
        self
            The fitted estimator.
        """
        alpha = scalars.validate_non_negative("alpha", self.alpha)
        l1_ratio, X = scalars.validate_fraction("l1_ratio", self.l1_ratio), collect_table(X)
        matrix, y = self._validate_arrays(
            X, to_survival_columns(y), multi_output=True, y_numeric=True
        )
        rows, settings = self._build_settings(
            X, (matrix, _add_events(y)), sample_weight, family="cox"
        )
        fit = self._solve_source(X, ArraySource(rows, True), alpha, l1_ratio, settings)[0]
        assert rows.intervals is not None
        self.coef_, self.dual_gap_, self._baseline = fit.coef, fit.gap, fit._baseline
        self.unique_times_ = np.unique(rows.intervals[:, 1])
        return self

    def predict(self, X: Any) -> FloatArray:
        """Predict the risk score `X @ coef_`, of shape (n_samples,). Higher is earlier."""
        return self._compute_linear_predictor(X)

    def predict_cumulative_hazard_function(self, X: Any, return_array: bool = False) -> Any:
        """Predict a `StepFunction` for each row of `X`, or its values at `unique_times_`."""
        return self._format_curves(self._compute_hazards(X), 0.0, return_array)

    def predict_survival_function(self, X: Any, return_array: bool = False) -> Any:
        """Predict a `StepFunction` for each row of `X`, or its values at `unique_times_`."""
        return self._format_curves(np.exp(-self._compute_hazards(X)), 1.0, return_array)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute Harrell's concordance index of the risk scores of `X` with the outcomes `y`."""
        risks, family = self.predict(X), Settings(family="cox").create_family()
        rows = ValidatedRows.from_arrays(
            risks[:, None], _add_events(y), sample_weight, None, family
        )
        rows.validate_total_weight()
        assert rows.intervals is not None
        return compute_concordance(
            rows.intervals, rows.y[:, 0], rows.row_weights, risks[None]
        ).item()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.positive_only = True
        return tags

    def _compute_hazards(self, X: Any) -> FloatArray:
        risks = self.predict(X)
        assert self._baseline is not None
        return self._baseline.compute_hazards(
            risks, np.zeros(len(risks), np.int64), self.unique_times_
        )

    def _format_curves(self, values: FloatArray, initial_value: float, return_array: bool) -> Any:
        if return_array:
            return values
        return np.array([StepFunction(self.unique_times_, row, initial_value) for row in values])
