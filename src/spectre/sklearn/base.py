"""The base classes of the estimators: shared parameters, input validation and prediction."""

from contextlib import nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, fields, replace
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse
from narwhals.dependencies import is_pandas_dataframe
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from spectre.data.sources import ArraySource
from spectre.fitting import solve_source_path
from spectre.inputs import scalars
from spectre.inputs.arrays import to_matrix
from spectre.inputs.options import Options, Settings, format_option_docs
from spectre.inputs.rows import ValidatedRows
from spectre.results.path import Path, warn_if_unconverged
from spectre.results.prediction import compute_linear_predictor
from spectre.runtime.types import FloatArray
from spectre.tables.frames import (
    collect_table,
    get_feature_names,
    is_table,
    select_columns_by_name,
    table_to_array,
)

# Spectre detects non-finite values in its own first pass, so scikit-learn's pass is skipped.
_CHECK_PARAMS: dict[str, Any] = {"accept_sparse": True, "ensure_all_finite": False}


# scikit-learn reads an estimator's parameters from its `__init__`, which `dataclass` generates.
@dataclass(repr=False, eq=False, kw_only=True)
class BaseLinearEstimator(AutoRequestMixin, BaseEstimator):  # type: ignore[misc]
    """Base class of all estimators."""

    tol: float = Settings.tol
    standardize: bool = False
    penalty_factor: Any = None
    lower: Any = None
    upper: Any = None
    feature_groups: Any = None
    within_group_ratio: float = 0.0
    relax: Any = 0.0
    max_features: int | None = None
    progress: bool | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _validate_features(self, X: Any) -> Any:
        """Return `X` for a prediction. The columns of a table are matched by name."""
        check_is_fitted(self)
        X = collect_table(X)
        feature_names = getattr(self, "feature_names_in_", None)
        if feature_names is not None and set(feature_names) <= set(get_feature_names(X) or ()):
            X = select_columns_by_name(X, tuple(feature_names))
        return to_matrix(validate_data(self, X, reset=False, **_CHECK_PARAMS))

    def _compute_linear_predictor(self, X: Any) -> FloatArray:
        X, coef = self._validate_features(X), self.coef_
        coef = coef.toarray() if scipy.sparse.issparse(coef) else np.asarray(coef)
        return compute_linear_predictor(X, coef, np.asarray(getattr(self, "intercept_", 0.0)))

    def _validate_arrays(self, X: Any, y: Any, **check_options: Any) -> tuple[Any, Any]:
        """Apply scikit-learn's checks to training data."""
        if is_table(X):
            # scikit-learn converts more, such as numbers that are stored as text, but is slower.
            with suppress(ValueError) if is_pandas_dataframe(X) else nullcontext():
                X = table_to_array("X", X)
        # `validate_data` modifies its estimator, but a failed fit must leave `self` unchanged.
        return validate_data(type(self)(), X, y, **check_options, **_CHECK_PARAMS)  # type: ignore[no-any-return]

    def _build_settings(
        self,
        X: Any,
        arrays: tuple[Any, Any],
        sample_weight: Any,
        allow_relax_list: bool = False,
        **options: Any,
    ) -> tuple[ValidatedRows, Settings]:
        """Return the rows of `arrays`, from `_validate_arrays`, and the parameters as `Settings`.

        `X` supplies the feature names, and `options` add to the parameters.
        """
        row_count, feature_count = arrays[0].shape
        options |= {
            name: getattr(self, name) for name in Options.__annotations__ if hasattr(self, name)
        }
        options["intercept"] = scalars.validate_bool(
            "fit_intercept", getattr(self, "fit_intercept", True)
        )
        weights = (
            np.full(row_count, sample_weight) if isinstance(sample_weight, Real) else sample_weight
        )
        settings = Settings.from_options(
            options | {"weights": weights}, allow_relax_list=allow_relax_list
        )
        rows = settings.validate_rows(*arrays)
        metadata = replace(rows.metadata, feature_names=get_feature_names(X))
        return rows, settings.broadcast_to_features(feature_count, metadata)

    def _solve_source(
        self, X: Any, source: ArraySource, alpha: float, l1_ratio: float, settings: Settings
    ) -> Path:
        """Solve at `alpha`, and record the features of `X`, which only a successful fit may do."""
        path = solve_source_path(source, np.array([alpha]), l1_ratio, settings)
        warn_if_unconverged([path], settings.tol)
        self._record_features(X)
        return path

    def _record_features(self, X: Any) -> None:
        validate_data(self, X if hasattr(X, "shape") else np.asarray(X), skip_check_array=True)


def format_parameter_docs(estimator_class: Any) -> str:
    """Return the docstring entries of the parameters that are options of `spectre.fit`."""
    return format_option_docs({field.name: field.default for field in fields(estimator_class)})


@dataclass(repr=False, eq=False)
class BaseElasticNet(RegressorMixin, BaseLinearEstimator):  # type: ignore[misc]
    """Base class of the four least-squares estimators."""

    _: KW_ONLY
    fit_intercept: bool = True
    positive: bool = False
    joint: bool = False
    # Parameters of scikit-learn's solver, which are accepted and ignored.
    precompute: Any = False
    max_iter: int = 1000
    copy_X: bool = True
    random_state: Any = None
    selection: str = "cyclic"

    def predict(self, X: Any) -> FloatArray:
        """Predict the target with the fitted linear model.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, n_features)
            Samples. The columns of a table are matched to `feature_names_in_` by name.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            Predicted values.
        """
        return self._compute_linear_predictor(X)

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a CSR matrix of shape (n_outputs, n_features)."""
        return scipy.sparse.csr_matrix(np.atleast_2d(self.coef_))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _validate_inputs(
        self, X: Any, y: Any, sample_weight: Any, *, allow_relax_list: bool = False
    ) -> tuple[ValidatedRows, Settings]:
        """Return the validated data, and the estimator's parameters as `Settings`."""
        arrays = self._validate_arrays(X, y, multi_output=True, y_numeric=True)
        rows, settings = self._build_settings(X, arrays, sample_weight, allow_relax_list)
        if scalars.validate_bool("positive", self.positive):
            settings = replace(settings, lower=np.zeros(rows.X.shape[1]))
        return rows, settings

    def _fit_at_alpha(
        self, X: Any, source: ArraySource, alpha: float, l1_ratio: float, settings: Settings
    ) -> None:
        """Solve on `source`, and set the fitted attributes. `X` supplies the feature names."""
        path = self._solve_source(X, source, alpha, l1_ratio, settings)
        fit, output_count = path[0], source.rows.y.shape[1]
        self.coef_ = fit.coef.ravel() if output_count == 1 else fit.coef
        self.intercept_ = fit.intercept if settings.intercept else 0.0
        self.dual_gap_ = fit.gap if output_count == 1 else path._gap[0]
        self.n_iter_ = 1 if output_count == 1 else [1] * output_count


SHARED_PARAMETER_DOCS = f"""\
fit_intercept : bool, default=True
    Whether to fit an intercept, which is never penalized.
positive : bool, default=False
    Whether to constrain the coefficients to be non-negative. Overrides `lower`.
{format_parameter_docs(BaseElasticNet)}
precompute, max_iter, copy_X, random_state, selection
    Ignored. Accepted for compatibility with scikit-learn."""

RULE_DOCS = """\
rule : "min" or "1se", default="min"
    Select the best alpha, or the largest whose mean is within one standard error of the best."""

SHARED_ATTRIBUTE_DOCS = """\
coef_ : ndarray of shape (n_features,) or (n_outputs, n_features)
    Coefficients.
intercept_ : float or ndarray of shape (n_outputs,)
    Intercept.
dual_gap_ : float or ndarray of shape (n_outputs,)
    Duality gap: an upper bound on the objective's distance from its minimum.
n_iter_ : int or list of int
    Always 1 for each output.
n_features_in_ : int
    Number of features seen in `fit`.
feature_names_in_ : ndarray of shape (n_features,)
    Names of the features seen in `fit`. Defined only if `X` had string column names."""
