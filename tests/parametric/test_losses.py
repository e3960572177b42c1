"""`MSELoss` and `r2_loss` match their formulas and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score

from spectre.parametric import MSELoss, r2_loss

RNG = np.random.default_rng(0)
TARGET, PREDICTION, WEIGHTS = RNG.normal(size=(30, 3)), RNG.normal(size=(30, 3)), RNG.random(30)


@pytest.mark.parametrize("weights", [None, WEIGHTS, WEIGHTS[:, None]])
def test_mse_loss_sums_over_outputs(weights):
    row_weights = np.ones(30) if weights is None else WEIGHTS
    weighted_sum = row_weights @ ((TARGET - PREDICTION) ** 2).sum(axis=1)
    inputs = {"X": torch.tensor(TARGET), "Y": torch.tensor(PREDICTION), "weights": weights}
    assert MSELoss()(inputs).item() == pytest.approx(weighted_sum / row_weights.sum())
    assert MSELoss("sum", -2)(inputs).item() == pytest.approx(-2 * weighted_sum)


def test_mse_loss_does_not_broadcast():
    assert MSELoss()({"X": torch.arange(5.0), "Y": torch.arange(5.0)[:, None]}) == 0
    with pytest.raises(ValueError, match="shape"):
        MSELoss()({"X": TARGET[:, 0], "Y": PREDICTION})


def test_r2_loss_matches_scikit_learn():
    output_scores = r2_score(TARGET, PREDICTION, sample_weight=WEIGHTS, multioutput="raw_values")
    for reduce, expected in [
        ("mean", output_scores.mean()),
        ("sum", output_scores.sum()),
        ("none", output_scores),
    ]:
        assert r2_loss(TARGET, PREDICTION, WEIGHTS, reduce).numpy() == pytest.approx(expected)


def test_r2_loss_is_one_or_zero_for_constant_target():
    target = torch.full((30,), 0.1)
    assert r2_loss(target, target, WEIGHTS) == 1
    assert r2_loss(target, target + 1e-3, WEIGHTS) == 0


def test_r2_loss_is_accurate_for_float32_with_large_mean():
    target, prediction = (
        torch.tensor(array + 1e4).float() for array in (TARGET, TARGET + PREDICTION / 3)
    )
    expected = r2_score(target.double(), prediction.double())
    assert r2_loss(target, prediction).item() == pytest.approx(expected, abs=1e-6)
