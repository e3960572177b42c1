"""Mutating a value that a result returns does not change the result."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal

import spectre
from tests.oracle import make_regression

X, Y = make_regression(output_count=2)
BUILDERS = {
    "fit": lambda X: spectre.fit(X, Y, 0.1),
    "path": lambda X: spectre.fit_path(X, Y[:, 0], 5),
    "path item": lambda X: spectre.fit_path(X, Y, 5)[3],
    "cross-validation": lambda X: spectre.cross_validate(X, Y, 5, per_output=True),
    "best": lambda X: spectre.cross_validate(X, Y, 5, per_output=True).best,
    "stability": lambda X: spectre.stability_selection(X, Y[:, 0], subsamples=4),
}


def collect_arrays(result):
    values = {name: getattr(result, name) for name in dir(result) if not name.startswith("_")}
    if hasattr(result, "predict"):
        values["predict"] = result.predict(X)
    return {
        name: value.detach().numpy() if isinstance(value, torch.Tensor) else value
        for name, value in values.items()
        if isinstance(value, np.ndarray | torch.Tensor)
    }


def assert_mutation_has_no_effect(result):
    expected = copy.deepcopy(collect_arrays(result))
    for values in collect_arrays(result).values():
        values[...] = ~values if values.dtype == bool else values + 7
    actual = collect_arrays(result)
    # These two arrays are cached because they are large. No other attribute depends on them.
    cached_name = "coef" if isinstance(result, spectre.Path) else "predictions"
    assert_equal(actual | {cached_name: None}, expected | {cached_name: None})


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, lambda X: torch.tensor(X).float()])
def test_mutated_arrays_do_not_change_the_result(name, convert):
    assert_mutation_has_no_effect(BUILDERS[name](convert(X)))


def test_mutated_tensors_do_not_change_a_fit_with_gradients():
    assert_mutation_has_no_effect(spectre.fit(torch.tensor(X, requires_grad=True), Y, 0.1))


def test_mutated_containers_do_not_change_cross_validation():
    cv = spectre.cross_validate(X, Y, 5)
    cv.fold_paths.clear()
    cv.least_errors.clear()
    assert (len(cv.fold_paths), len(cv.least_errors)) == (5, 1)
