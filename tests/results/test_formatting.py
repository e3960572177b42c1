"""The duality gap is printed relative to the objective."""

import numpy as np
import pytest

import spectre
from spectre.results.formatting import format_relative_gap
from spectre.results.path import warn_if_unconverged

X = np.random.default_rng(0).normal(size=(40, 3))
y = X @ [1.0, 0.0, -2.0]


@pytest.mark.parametrize(
    ("gap", "objective", "converged", "expected"),
    [
        (0.97, 1e8, True, "9.7e-09"),
        (0.0, 0.0, True, "0.0e+00"),
        (1e-30, 0.0, True, "round-off"),
        (1e-15, 1e-30, True, "round-off"),
        (2.0, 2.0, False, "1.0e+00"),
        (1e-30, 0.0, False, "inf"),
    ],
)
def test_format_relative_gap_handles_zero_and_roundoff(gap, objective, converged, expected):
    assert format_relative_gap(gap, objective, converged) == expected


def test_repr_shows_the_relative_gap():
    path = spectre.fit_path(X, 1e6 * y, 10)
    assert f"max relative gap={max(path.gap / path.objective):.1e}" in repr(path)
    assert f"relative gap={path.gap[5] / path.objective[5]:.1e}" in repr(path[5])


def test_convergence_warning_shows_the_largest_relative_gap():
    path = spectre.fit_path(X, y, [1.0, 0.5])
    path._gap[:, 0], path._objective[:, 0], path._converged[:] = [2, 1], [200, 10], False
    with pytest.warns(spectre.ConvergenceWarning, match=r"alpha=0\.5.*gap of 1\.0e-01"):
        warn_if_unconverged([path], tol=1e-6)
