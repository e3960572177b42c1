"""ElasticLinear under Lightning's Tuner, command line and process launcher."""

import sys

import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from numpy.testing import assert_allclose, assert_array_equal

from spectre.parametric import ElasticLinear
from tests.parametric.factories import (
    EXPECTED_COEF,
    QUIET_OPTIONS,
    X,
    Y,
    build_loader,
    build_module,
    build_trainer,
    get_coef,
)


class CustomOptimizer(torch.optim.SGD):
    """A class from outside torch, which a checkpoint stores by name."""


class RegressionData(LightningDataModule):
    def train_dataloader(self):
        return build_loader()

    val_dataloader = test_dataloader = train_dataloader


def test_lr_find_sets_the_learning_rate_and_leaves_the_module_untrained():
    module, trainer = build_module(), build_trainer(max_epochs=10)
    initial_coef = get_coef(module).copy()
    finder = Tuner(trainer).lr_find(module, build_loader(), build_loader(), num_training=30)
    assert_array_equal(get_coef(module), initial_coef)
    assert (module.is_trained, module.gap) == (False, None)
    trainer.fit(module, build_loader())
    assert trainer.optimizers[0].param_groups[0]["lr"] == module.lr == finder.suggestion()
    assert_allclose(get_coef(module), EXPECTED_COEF, atol=1e-10)


@pytest.mark.parametrize("is_subclass_mode", [False, True])
def test_cli_tests_and_resumes_from_ckpt_path(is_subclass_mode, monkeypatch):
    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        return LightningCLI(
            ElasticLinear,
            RegressionData,
            save_config_callback=None,
            trainer_defaults={"devices": 1, **QUIET_OPTIONS},
            subclass_mode_model=is_subclass_mode,
            seed_everything_default=False,
        )

    layer = '{"class_path": "torch.nn.Linear", "init_args": {"in_features": 6, "out_features": 1}}'
    class_options = ["--model=ElasticLinear"] if is_subclass_mode else []
    layer = layer if is_subclass_mode else f'{{"head": {layer}}}'
    options = [*class_options, f"--model.model={layer}", "--model.alpha=0.2"]
    fit_cli = run_cli("fit", *options, "--trainer.max_epochs=1")
    path_option = f"--ckpt_path={fit_cli.trainer.checkpoint_callback.best_model_path}"
    test_cli = run_cli("test", *options, path_option)
    assert test_cli.trainer.callback_metrics["test_r2"] == pytest.approx(
        fit_cli.model.score(X, Y).item()
    )
    resumed_cli = run_cli("fit", *options, path_option, "--trainer.max_epochs=2")
    assert resumed_cli.trainer.global_step == 12
    assert_allclose(get_coef(resumed_cli.model), EXPECTED_COEF, atol=1e-6)
    build_module(optimizer_fn=CustomOptimizer).fit(X, Y).save_checkpoint("direct.ckpt")
    assert run_cli("test", *options, "--ckpt_path=direct.ckpt").model.gap < 1e-12
    loaded = ElasticLinear.load_from_checkpoint(
        resumed_cli.trainer.checkpoint_callback.best_model_path
    )
    assert loaded.gap == resumed_cli.model.gap is not None


def test_ddp_spawn_returns_a_trained_module(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("MASTER_PORT", "")  # Lightning sets it, so register it for restoring.
    monkeypatch.delenv("MASTER_PORT")
    module = build_module(standardize=True, device="cpu")
    trainer = build_trainer(strategy="ddp_spawn", accelerator="cpu", devices=2)
    trainer.fit(module, build_loader(), build_loader())
    expected = build_module(standardize=True, device="cpu").fit(X, Y)
    assert module.score(X, Y).item() == pytest.approx(expected.score(X, Y).item())
    assert trainer.callback_metrics["val_r2"] == pytest.approx(expected.score(X, Y).item())
    assert 0 <= module.gap < 1e-12
    assert module.loss(X[:3], target=Y[:3]).item() == pytest.approx(
        expected.loss(X[:3], target=Y[:3]).item()
    )
