"""Elastic-net models for Python and PyTorch, with a duality gap that certifies each fit.

Functions
---------
fit
    Fit the model at one alpha, and return a `Fit`.
fit_path
    Fit the model at a sequence of alphas, and return a `Path`.
cross_validate
    Select alpha, l1_ratio and relax by held-out error, and return a `CrossValidation`.
stability_selection
    Select features with a bound on false positives, and return a `Stability`.
load
    Read a `Fit` that `Fit.save` wrote.

Subpackages
-----------
sklearn
    Replacements for scikit-learn's elastic-net, logistic, Poisson, gamma and Tweedie estimators,
    and `CoxRegressor`.
parametric
    `ElasticLinear` and `ElasticGLM`, Lightning modules with an elastic-net penalty.

Examples
--------
>>> import spectre
>>> X, y = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0]], [0.0, 2.0, 4.0]
>>> spectre.fit(X, y, alpha=0.5, l1_ratio=1).predict([[3.0, 0.0]])
array([4.5])
"""

from importlib import import_module
from types import ModuleType

from spectre.fitting import fit, fit_path
from spectre.inputs.moments import Moments
from spectre.results.cross_validation import CrossValidation
from spectre.results.fit import ConvergenceWarning, Fit, load
from spectre.results.path import Path
from spectre.results.stability import Stability
from spectre.selection.cross_validation import cross_validate
from spectre.selection.stability import stability_selection

__all__ = [
    "ConvergenceWarning",
    "CrossValidation",
    "Fit",
    "Moments",
    "Path",
    "Stability",
    "cross_validate",
    "fit",
    "fit_path",
    "load",
    "stability_selection",
]


def __getattr__(name: str) -> ModuleType:
    # torch, Lightning and scikit-learn take seconds to import, so these load on first access.
    if name in ("parametric", "sklearn"):
        return import_module(f"spectre.{name}")
    raise AttributeError(f"module 'spectre' has no attribute {name!r}")
