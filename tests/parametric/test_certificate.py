"""`gap` is reported only for the state that it certifies."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

import spectre
from spectre.parametric import ElasticLinear
from tests.parametric.factories import X, Y, build_loader, build_module, build_trainer

FORMAT_1_PATH = Path(__file__).with_name("format-1.ckpt")
CHANGES = {
    "state_dict": lambda module: module.load_state_dict(build_module().state_dict()),
    "weight": lambda module: module.weight.data.mul_(2),
    "bias": lambda module: module.bias.data.add_(1),
    "dtype": lambda module: module.half(),
    "alpha": lambda module: setattr(module, "alpha", 0.3),
    "l1_ratio": lambda module: setattr(module, "l1_ratio", 0.3),
    "reduce": lambda module: setattr(module.loss_fn, "reduce", "sum"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_gap_is_none_after_a_change(name):
    module = build_module().fit(X, Y)
    assert module.gap is not None
    CHANGES[name](module)
    assert module.gap is None
    module.save_checkpoint("changed.ckpt")
    assert torch.load("changed.ckpt")["spectre"]["gap"] is None


def test_save_checkpoint_keeps_the_keys_of_format_1():
    build_module().fit(X, Y).save_checkpoint("current.ckpt")
    entry = torch.load("current.ckpt")["spectre"]
    assert set(entry) == {
        "format",
        "is_trained",
        "gap",
        "certificate",
        "feature_names",
        "deviation",
        "family",  # Optional: a checkpoint without it is Gaussian.
    }
    assert set(entry["certificate"]) == {"gap", "fingerprint", "frozen_names", "is_reconstructed"}


def test_gap_survives_freezing_but_not_unfreezing():
    module = build_module().fit(X, Y)
    module.bias.requires_grad_(False)
    assert module.gap is not None
    module.fit(X, Y + 1).bias.requires_grad_(True)
    assert module.gap is None


def test_gap_is_none_when_loading_overrides_alpha():
    build_module().fit(X, Y).save_checkpoint("current.ckpt")
    for path in ("current.ckpt", FORMAT_1_PATH):
        assert ElasticLinear.load_from_checkpoint(path, device="cpu").gap is not None
        assert ElasticLinear.load_from_checkpoint(path, alpha=5.0).gap is None
        module = build_module(alpha=5.0)
        build_trainer().validate(module, build_loader(), ckpt_path=path, verbose=False)
        assert module.gap is None


def test_gap_is_none_for_averaged_weights_in_a_checkpoint_without_fingerprint():
    checkpoint = torch.load(FORMAT_1_PATH)
    checkpoint["current_model_state"] = checkpoint["state_dict"]
    checkpoint["state_dict"] = build_module().state_dict()
    torch.save(checkpoint, "averaged.ckpt")
    assert ElasticLinear.load_from_checkpoint("averaged.ckpt").gap is None


def test_gap_is_not_saved_beside_weights_that_a_callback_replaced():
    class ReplaceWeights(Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["state_dict"] = build_module().state_dict()

    trainer = build_trainer(callbacks=[ReplaceWeights()])
    trainer.fit(build_module(), build_loader())
    assert torch.load(trainer.checkpoint_callback.best_model_path)["spectre"]["gap"] is None


@pytest.mark.filterwarnings("ignore:.*cannot hold this solution")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"lower": -0.1, "upper": 0.1}, {"standardize": True}])
def test_gap_bounds_the_suboptimality_of_rounded_weights(dtype, options):
    module = build_module(model=nn.Linear(6, 1, dtype=dtype), **options).fit(X, Y).double()
    optimum = spectre.fit(X, Y, 0.2, **options).objective
    assert module.loss(X, target=Y).item() - optimum <= module.gap < 1e-2 * optimum
