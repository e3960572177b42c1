"""`ElasticNet` and `Lasso`: the estimators that fit one alpha."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

from sklearn.utils.metadata_routing import UNUSED

from spectre.data.sources import ArraySource
from spectre.inputs import scalars
from spectre.inputs.options import fill_docstring
from spectre.sklearn.base import SHARED_ATTRIBUTE_DOCS, SHARED_PARAMETER_DOCS, BaseElasticNet
from spectre.tables.frames import collect_table

_PARAMETER_DOCS = f"""\
{SHARED_PARAMETER_DOCS}
warm_start : bool, default=False
    Ignored. Accepted for compatibility with scikit-learn."""


@dataclass(repr=False, eq=False)
class _BaseSingleAlpha(BaseElasticNet):
    """Base class of `ElasticNet` and `Lasso`."""

    alpha: float = 1.0
    _: KW_ONLY
    warm_start: bool = False

    __metadata_request__fit: ClassVar = {"check_input": UNUSED}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, n_features)
            Training data.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Target values.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative sample weights.
        check_input : bool, default=True
            Ignored. The input is always validated.

        Returns
        -------
        self
            The fitted estimator.
        """
        alpha = scalars.validate_non_negative("alpha", self.alpha)
        l1_ratio = scalars.validate_fraction("l1_ratio", self.l1_ratio)
        X = collect_table(X)
        rows, settings = self._validate_inputs(X, y, sample_weight)
        self._fit_at_alpha(X, ArraySource(rows, settings.intercept), alpha, l1_ratio, settings)
        return self


@fill_docstring(parameters=_PARAMETER_DOCS, attributes=SHARED_ATTRIBUTE_DOCS)
@dataclass(repr=False, eq=False, kw_only=True)
class ElasticNet(_BaseSingleAlpha):
    """Linear regression with L1 and L2 penalties: a replacement for scikit-learn's `ElasticNet`.

    The objective is that of `spectre.fit`.

    Parameters
    ----------
    alpha : float, default=1.0
        Penalty strength. 0 gives least squares.
    l1_ratio : float, default=0.5
        Weight of the L1 term in the penalty, from 0 (ridge) to 1 (lasso).
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from spectre.sklearn import ElasticNet
    >>> X, y = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0]], [0.0, 2.0, 4.0]
    >>> ElasticNet(alpha=0.5, l1_ratio=0.5).fit(X, y).coef_.round(2)
    array([1.18, 0.  ])
    """

    l1_ratio: float = 0.5


@fill_docstring(parameters=_PARAMETER_DOCS, attributes=SHARED_ATTRIBUTE_DOCS)
class Lasso(_BaseSingleAlpha):
    """Linear regression with an L1 penalty: `ElasticNet` with `l1_ratio=1`.

    Parameters
    ----------
    alpha : float, default=1.0
        Penalty strength. 0 gives least squares.
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from spectre.sklearn import Lasso
    >>> X, y = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0]], [0.0, 2.0, 4.0]
    >>> Lasso(alpha=0.5).fit(X, y).coef_
    array([1.25, 0.  ])
    """

    l1_ratio = 1.0
