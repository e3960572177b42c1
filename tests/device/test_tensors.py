"""Dense tensors on an accelerator."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import spectre
from spectre.parametric import ElasticLinear
from tests.oracle import assert_optimal, assert_path_optimal, make_regression
from tests.test_options import make_option_sets, make_problem


@pytest.mark.parametrize("option_set", make_option_sets(1, 5))
@pytest.mark.parametrize("shape", [(300, 12), (24, 160)])
def test_device_fit_is_optimal_for_each_option(to_device, shape, option_set):
    (X, y), options = make_problem(shape), make_option_sets(*shape)[option_set]
    for l1_ratio in (0, 1):
        path = spectre.fit_path(to_device(X), to_device(y), 6, l1_ratio=l1_ratio, **options)
        assert path.coef.device == to_device(y).device
        assert_path_optimal(path, X, y, **options)
    assert_optimal(spectre.fit(to_device(X), y, 0, **options), X, y, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool])
def test_device_fit_on_low_precision_dtype_matches_float64(to_device, dtype):
    X, y = make_regression(400, 30)
    X_device = to_device(X + 1e4 if dtype == torch.float32 else X.round(), dtype)
    X_original, expected = X_device.clone(), spectre.fit(X_device.double().cpu().numpy(), y, 0.01)
    fit = spectre.fit(X_device, y, 0.01)
    assert fit.objective == pytest.approx(expected.objective, rel=1e-12)
    assert_allclose(
        fit.predict(X_device).cpu(), expected.predict(X_device.double().cpu().numpy()), atol=1e-5
    )
    assert torch.equal(X_device, X_original)


@pytest.mark.parametrize("shape", [(200, 9), (30, 200)])
def test_selection_functions_and_elastic_linear_match_host_results(to_device, shape):
    X, y = make_regression(*shape)
    cv, expected = (
        spectre.cross_validate(*data, 9, relax=0.5)
        for data in ((to_device(X), to_device(y)), (X, y))
    )
    assert_allclose(cv.predictions.cpu(), expected.predictions, atol=1e-3)
    assert cv.best.score(to_device(X), to_device(y)) == pytest.approx(
        expected.best.score(X, y), abs=1e-5
    )
    stability_result = spectre.stability_selection(to_device(X), to_device(y), subsamples=3)
    assert_allclose(
        stability_result.frequency.cpu(), spectre.stability_selection(X, y, subsamples=3).frequency
    )
    for data in ((to_device(X), to_device(y)), ([(to_device(X), to_device(y))],)):
        module = ElasticLinear(model=torch.nn.Linear(shape[1], 1).double(), alpha=0.1).fit(*data)
        assert_allclose(module.weight.detach().cpu()[0], spectre.fit(X, y, 0.1).coef, atol=1e-9)


def test_device_fit_reports_index_of_nan(to_device):
    X, y = make_regression()
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match=r"NaN at X\[7, 2\]"):
        spectre.fit(to_device(X), to_device(y))
