"""`PoissonRegressor`, `GammaRegressor` and `TweedieRegressor`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from spectre.data.sources import ArraySource
from spectre.inputs import scalars
from spectre.inputs.options import Settings, fill_docstring
from spectre.inputs.rows import ValidatedRows
from spectre.results.scoring import compute_score
from spectre.runtime.types import FloatArray
from spectre.sklearn.base import BaseLinearEstimator, format_parameter_docs
from spectre.tables.frames import collect_table


@dataclass(repr=False, eq=False, kw_only=True)
class _BaseGLM(RegressorMixin, BaseLinearEstimator):  # type: ignore[misc]
    """Base class of the regressors with a deviance loss."""

    alpha: float = 1.0
    l1_ratio: float = 0.0
    fit_intercept: bool = True
    # Parameters of scikit-learn's solvers, which are accepted and ignored.
    solver: str = "auto"
    max_iter: int = 100
    warm_start: bool = False
    verbose: int = 0

    def _get_family_options(self) -> dict[str, Any]:
        raise NotImplementedError(f"{type(self).__name__} must define _get_family_options.")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, n_features)
            Training data.
        y : array-like of shape (n_samples,)
            Target values.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative sample weights.

        Returns
        -------
        self
            The fitted estimator.
        """
        alpha = scalars.validate_non_negative("alpha", self.alpha)
        l1_ratio = scalars.validate_fraction("l1_ratio", self.l1_ratio)
        X, options = collect_table(X), self._get_family_options()
        arrays = self._validate_arrays(X, y, y_numeric=True)
        rows, settings = self._build_settings(X, arrays, sample_weight, **options)
        fit = self._solve_source(
            X, ArraySource(rows, settings.intercept), alpha, l1_ratio, settings
        )[0]
        self.coef_, self.intercept_, self.dual_gap_ = fit.coef, float(fit.intercept), fit.gap
        self.n_iter_, self._family_options = 1, options
        return self

    def predict(self, X: Any) -> FloatArray:
        """Predict the mean of the target, of shape (n_samples,), for each row of `X`."""
        linear_predictor = self._compute_linear_predictor(X)
        family = Settings(**self._family_options).create_family()
        return np.asarray(family.apply_inverse_link(linear_predictor))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute D², the fraction of the deviance of `y` that the predictions for `X` explain."""
        linear_predictor = self._compute_linear_predictor(X)[:, None]
        family = Settings(**self._family_options).create_family()
        rows = ValidatedRows.from_arrays(linear_predictor, y, sample_weight, None, family)
        rows.validate_total_weight()
        rows.validate_finite()
        return compute_score(rows, linear_predictor)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = getattr(self, "power", 1) != 0
        return tags


_DOCS = {
    "parameters": f"""\
alpha : float, default=1.0
    Penalty strength, as in `spectre.fit`.
l1_ratio : float, default=0.0
    Weight of the L1 term in the penalty, from 0 (ridge) to 1 (lasso).
fit_intercept : bool, default=True
    Whether to fit an intercept, which is never penalized.
{format_parameter_docs(_BaseGLM)}
solver, max_iter, warm_start, verbose
    Ignored. Accepted for compatibility with scikit-learn.""",
    "attributes": """\
coef_ : ndarray of shape (n_features,)
    Coefficients.
intercept_ : float
    Intercept.
dual_gap_ : float
    Duality gap: an upper bound on the objective's distance from its minimum.
n_iter_, n_features_in_, feature_names_in_
    As in `ElasticNet`.""",
}


@fill_docstring(**_DOCS)
class PoissonRegressor(_BaseGLM):
    """Poisson regression with a log link: a replacement for scikit-learn's `PoissonRegressor`.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from spectre.sklearn import PoissonRegressor
    >>> PoissonRegressor(alpha=0).fit([[0], [1], [2]], [1, 2, 4]).predict([[3]]).round(6)
    array([8.])
    """

    def _get_family_options(self) -> dict[str, Any]:
        return {"family": "poisson"}


@fill_docstring(**_DOCS)
class GammaRegressor(_BaseGLM):
    """Gamma regression with a log link: a replacement for scikit-learn's `GammaRegressor`.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}
    """

    def _get_family_options(self) -> dict[str, Any]:
        return {"family": "gamma"}


@fill_docstring(**_DOCS)
@dataclass(repr=False, eq=False, kw_only=True)
class TweedieRegressor(_BaseGLM):
    """Tweedie regression: a replacement for scikit-learn's `TweedieRegressor`, where it is convex.

    Parameters
    ----------
    power : float, default=0.0
        0 for the squared loss, or from 1 (Poisson) to 2 (gamma).
    link : "auto", "identity" or "log", default="auto"
        The identity for `power=0`, and otherwise the logarithm. No other pair is accepted.
    {parameters}

    Attributes
    ----------
    {attributes}
    """

    power: float = 0.0
    link: str = "auto"

    def _get_family_options(self) -> dict[str, Any]:
        power = scalars.validate_real("power", self.power)
        link = scalars.validate_choice("link", self.link, ("auto", "identity", "log"))
        if power == 0 and link != "log":
            return {"family": "gaussian"}
        if 1 <= power <= 2 and link != "identity":
            return {"family": "tweedie", "tweedie_power": power}
        raise ValueError(
            f"power={power:g} with link={link!r} is not supported. Use power=0 with the identity "
            "link, or a power from 1 to 2 with the log link, whose losses are convex."
        )
