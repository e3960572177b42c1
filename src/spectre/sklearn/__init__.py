"""Replacements for scikit-learn's elastic-net and generalized linear estimators, and a Cox model.

They have scikit-learn's objective, parameters and fitted attributes, and use Spectre's solver.

Notes
-----
Pickled estimators contain the names of this package's modules, so those must not be renamed.
"""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError('spectre.sklearn needs scikit-learn: pip install "spectre-elastic[sklearn]"')

from spectre.sklearn.cox import CoxRegressor
from spectre.sklearn.cross_validated import ElasticNetCV, LassoCV
from spectre.sklearn.glm import GammaRegressor, PoissonRegressor, TweedieRegressor
from spectre.sklearn.logistic import LogisticRegression
from spectre.sklearn.logistic_cv import LogisticRegressionCV
from spectre.sklearn.single import ElasticNet, Lasso

__all__ = [
    "CoxRegressor",
    "ElasticNet",
    "ElasticNetCV",
    "GammaRegressor",
    "Lasso",
    "LassoCV",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PoissonRegressor",
    "TweedieRegressor",
]
