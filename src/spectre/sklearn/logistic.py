"""`LogisticRegression`, and the base class that it shares with `LogisticRegressionCV`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from spectre.data.sources import ArraySource
from spectre.inputs import scalars
from spectre.inputs.options import Settings, fill_docstring
from spectre.inputs.rows import ValidatedRows
from spectre.results.fit import Fit
from spectre.runtime.types import FloatArray
from spectre.sklearn.base import BaseLinearEstimator, format_parameter_docs
from spectre.tables.frames import collect_table

# scikit-learn's default for a parameter that is not set.
UNSET = "deprecated"


@dataclass(repr=False, eq=False, kw_only=True)
class BaseLogistic(ClassifierMixin, BaseLinearEstimator):  # type: ignore[misc]
    """Binomial for two classes, and multinomial for more. Its alpha weighs the summed loss."""

    fit_intercept: bool = True
    class_weight: Any = None
    joint: bool = False
    # Parameters of scikit-learn's solvers, which are accepted and ignored.
    solver: str = "auto"
    max_iter: int = 100
    dual: Any = UNSET
    intercept_scaling: Any = UNSET
    random_state: Any = None
    verbose: int = 0

    def decision_function(self, X: Any) -> FloatArray:
        """Compute the logits: (n_samples,) for two classes, else (n_samples, n_classes)."""
        logits = self._compute_linear_predictor(X)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict(self, X: Any) -> Any:
        """Predict the label of each row of `X`."""
        logits = self.decision_function(X)
        return self.classes_[1 * (logits > 0) if logits.ndim == 1 else logits.argmax(axis=1)]

    def predict_log_proba(self, X: Any) -> FloatArray:
        """Predict the log-probabilities (n_samples, n_classes), in the order of `classes_`."""
        logits = self.decision_function(X)
        if logits.ndim == 1:
            return np.asarray(log_expit(np.column_stack([-logits, logits])))
        return np.asarray(log_softmax(logits, axis=1))

    def predict_proba(self, X: Any) -> FloatArray:
        """Predict the probabilities (n_samples, n_classes), in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def sparsify(self) -> Self:
        """Store `coef_` as a CSR array, and return the estimator."""
        check_is_fitted(self)
        self.coef_: Any = scipy.sparse.csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as a dense array, and return the estimator."""
        self.coef_ = self.sparsify().coef_.toarray()
        return self

    def _validate_inputs(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[ValidatedRows, Settings, Any]:
        """Return the rows with class weights applied, the settings, and the classes."""
        matrix, y = self._validate_arrays(X, y)
        check_classification_targets(y)
        labels, indices = np.unique(y, return_inverse=True)
        rows, settings = self._build_settings(
            X, (matrix, indices), sample_weight, family="binomial"
        )
        rows.validate_total_weight()
        weights = rows.weights
        if self.class_weight is not None:
            with np.errstate(divide="ignore"):
                factors = compute_class_weight(
                    self.class_weight, classes=labels, y=y, sample_weight=weights
                )
            weights = rows.row_weights * np.nan_to_num(factors, posinf=0.0)[indices]
        used = np.flatnonzero(np.bincount(indices, weights))
        if len(used) < 2:
            raise ValueError(
                "The data contains only one class of positive weight, but at least 2 are needed."
            )
        settings = replace(
            settings, family="multinomial" if len(used) > 2 else "binomial", weights=weights
        )
        return settings.validate_rows(rows.X, indices).encode_classes(used), settings, labels[used]

    def _store_fit(self, fit: Fit, classes: Any) -> None:
        self.coef_, self.intercept_ = np.atleast_2d(fit.coef), np.atleast_1d(fit.intercept)
        self.classes_, self.dual_gap_, self.n_iter_ = classes, fit.gap, np.ones(1, np.int32)


LOGISTIC_PARAMETER_DOCS = f"""\
fit_intercept : bool, default=True
    Whether to fit an intercept, which is never penalized.
class_weight : dict or "balanced", default=None
    A factor for the sample weights of each class. "balanced" gives all classes the same weight.
{format_parameter_docs(BaseLogistic)}
solver, max_iter, dual, intercept_scaling, random_state, verbose
    Ignored. Accepted for compatibility with scikit-learn."""

LOGISTIC_ATTRIBUTE_DOCS = """\
classes_ : ndarray of shape (n_classes,)
    Sorted labels of the classes that have positive weight.
coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    Coefficients. Two classes have one row.
intercept_ : ndarray of shape (1,) or (n_classes,)
    Intercepts.
dual_gap_ : float
    Duality gap of the objective divided by the total sample weight.
n_iter_, n_features_in_, feature_names_in_
    As in `ElasticNet`."""


def invert_strength(name: str, value: Any) -> float:
    """Return the alpha `1 / value` of scikit-learn's `C`, which may be infinite."""
    return 0.0 if value == np.inf else 1 / scalars.validate_positive(name, value)


@fill_docstring(parameters=LOGISTIC_PARAMETER_DOCS, attributes=LOGISTIC_ATTRIBUTE_DOCS)
@dataclass(repr=False, eq=False, kw_only=True)
class LogisticRegression(BaseLogistic):
    """Elastic-net logistic regression: a replacement for scikit-learn's `LogisticRegression`.

    Parameters
    ----------
    alpha : float, default=1.0
        Penalty strength against the summed loss: that of `spectre.fit` times the total weight.
    C : float, optional
        If set, it replaces `alpha` by `1 / C`.
    l1_ratio : float, default=0.0
        Weight of the L1 term in the penalty, from 0 (ridge) to 1 (lasso).
    {parameters}
    warm_start : bool, default=False
        Ignored.

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from spectre.sklearn import LogisticRegression
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
    >>> LogisticRegression(l1_ratio=0.5).fit(X, y).predict([[2.5]]).tolist()
    ['yes']
    """

    alpha: float = 1.0
    C: Any = UNSET
    l1_ratio: float = 0.0
    warm_start: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, n_features)
            Training data.
        y : array-like of shape (n_samples,)
            Class labels.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative sample weights.

        Returns
        -------
        self
            The fitted estimator.
        """
        alpha = scalars.validate_non_negative("alpha", self.alpha)
        if not (isinstance(self.C, str) and self.C == UNSET):
            alpha = invert_strength("C", self.C)
        l1_ratio, X = scalars.validate_fraction("l1_ratio", self.l1_ratio), collect_table(X)
        rows, settings, classes = self._validate_inputs(X, y, sample_weight)
        source, alpha = ArraySource(rows, settings.intercept), alpha / rows.row_weights.sum()
        self._store_fit(self._solve_source(X, source, alpha, l1_ratio, settings)[0], classes)
        return self
