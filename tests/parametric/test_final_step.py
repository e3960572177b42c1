"""The exact solve is one more training step, for metrics, callbacks and checkpoints."""

import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from numpy.testing import assert_allclose

from spectre.parametric import ElasticLinear
from tests.parametric.factories import (
    EXPECTED_COEF,
    X,
    Y,
    build_loader,
    build_module,
    build_trainer,
    get_coef,
)


def compute_mse(module, target=Y):
    return ((module.predict(X).cpu().numpy()[:, 0] - target) ** 2).mean()


def assert_exact_solution(module):
    assert_allclose(get_coef(module), EXPECTED_COEF, atol=1e-10)
    assert 0 <= module.gap < 1e-12
    assert module.is_trained


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize("val_check_interval", [1.0, 2])
@pytest.mark.parametrize("target_sign", [1, -1])
def test_solution_becomes_best_only_if_it_scores_best(save_last, val_check_interval, target_sign):
    checkpoint = ModelCheckpoint(monitor="val_loss", save_last=save_last)
    trainer = build_trainer(callbacks=[checkpoint], val_check_interval=val_check_interval)
    trainer.fit(build_module(), build_loader(), build_loader(X, target_sign * Y))
    best = ElasticLinear.load_from_checkpoint(checkpoint.best_model_path)
    assert compute_mse(best, target_sign * Y) == pytest.approx(checkpoint.best_model_score.item())
    assert (best.gap is not None) == (target_sign == 1)
    assert_exact_solution(ElasticLinear.load_from_checkpoint(checkpoint.last_model_path))


def test_solution_is_saved_after_early_stopping():
    checkpoint = ModelCheckpoint(monitor="val_loss")
    stopping = EarlyStopping("val_loss", min_delta=1e3, patience=2, check_on_train_epoch_end=False)
    trainer = build_trainer(max_epochs=50, callbacks=[checkpoint, stopping])
    trainer.fit(build_module(), build_loader(), build_loader())
    assert (trainer.current_epoch, stopping.stopped_epoch) == (3, 2)
    assert_exact_solution(ElasticLinear.load_from_checkpoint(checkpoint.best_model_path))


@pytest.mark.parametrize("save_weights_only", [False, True])
def test_snapshots_are_kept_and_the_solution_gets_its_own_step(save_weights_only):
    checkpoint = ModelCheckpoint(
        "snapshots",
        "{step}",
        every_n_train_steps=5,
        save_top_k=-1,
        save_weights_only=save_weights_only,
    )
    build_trainer(callbacks=[checkpoint]).fit(build_module(), build_loader())
    assert len(list(Path("snapshots").iterdir())) == 3
    for step in (5, 10, 11):
        snapshot = torch.load(f"snapshots/step={step}.ckpt")
        assert snapshot["global_step"] == step
        assert (snapshot["spectre"]["gap"] is not None) == (step == 11)
    assert_exact_solution(ElasticLinear.load_from_checkpoint(checkpoint.best_model_path))


@pytest.mark.parametrize("options", [{}, {"check_val_every_n_epoch": 5}, {"max_steps": 7}])
def test_metrics_and_callbacks_describe_the_returned_model(options):
    class Recorder(Callback):
        def on_train_end(self, trainer, module):
            self.gap, self.val_loss = module.gap, trainer.callback_metrics["val_loss"].item()

    module, recorder, logger = build_module(), Recorder(), CSVLogger("logs")
    trainer = build_trainer(
        callbacks=[recorder], logger=logger, enable_progress_bar=True, **options
    )
    trainer.fit(module, build_loader(), build_loader())
    with Path(logger.log_dir, "metrics.csv").open() as stream:
        last_row = list(csv.DictReader(stream))[-1]
    assert int(last_row["step"]) == trainer.global_step - 1
    for logged_loss in (
        last_row["val_loss"],
        recorder.val_loss,
        trainer.callback_metrics["val_loss"],
    ):
        assert float(logged_loss) == pytest.approx(compute_mse(module))
    assert recorder.gap == module.gap


@pytest.mark.parametrize("frozen_name", [None, "weight", "bias"])
def test_training_loss_of_the_solution_is_monitored(frozen_name):
    module, checkpoint = build_module(), ModelCheckpoint(monitor="train_loss")
    if frozen_name:
        getattr(module, frozen_name).requires_grad_(False)
    trainer = build_trainer(callbacks=[checkpoint])
    trainer.fit(module, build_loader())
    expected = module.loss(X, target=Y).item()
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(expected)
    assert checkpoint.best_model_score <= trainer.callback_metrics["train_loss"]


def test_stale_metric_does_not_score_the_solution():
    class CustomMetricModule(ElasticLinear):
        def training_step(self, batch, batch_idx):
            self.log("custom", 1.0)
            return super().training_step(batch, batch_idx)

    checkpoint = ModelCheckpoint(monitor="custom", save_top_k=-1, save_last=True)
    build_trainer(callbacks=[checkpoint]).fit(
        build_module(CustomMetricModule), build_loader(), build_loader()
    )
    assert len(checkpoint.best_k_models) == 2
    assert_exact_solution(ElasticLinear.load_from_checkpoint(checkpoint.last_model_path))


@pytest.mark.parametrize(
    "build_callback", [EMAWeightAveraging, lambda: StochasticWeightAveraging(1e-3, 1)]
)
def test_weight_averaging_does_not_replace_the_solution(build_callback):
    module, trainer = build_module(), build_trainer(callbacks=[build_callback()])
    trainer.fit(module, build_loader(), build_loader())
    assert_exact_solution(module)
    assert_exact_solution(
        ElasticLinear.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    )
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(compute_mse(module))


def test_solve_runs_when_hooks_do_not_call_super():
    class HookOverridingModule(ElasticLinear):
        def setup(self, stage):
            self.hook_count = 1

        def on_train_start(self):
            self.hook_count += 1

        on_train_end = configure_callbacks = on_train_start

    module = build_module(HookOverridingModule)
    module.hook_count = 0
    build_trainer().fit(module, build_loader())
    assert module.hook_count == 3
    assert_exact_solution(module)


def test_resuming_from_the_last_optimizer_step_runs_the_solve():
    checkpoint = ModelCheckpoint("snapshots", "{step}", save_top_k=-1)
    build_trainer(callbacks=[checkpoint]).fit(build_module(), build_loader())
    for step in (10, 11):
        module, trainer = build_module(), build_trainer(enable_progress_bar=True)
        trainer.fit(module, build_loader(), build_loader(), ckpt_path=f"snapshots/step={step}.ckpt")
        assert_exact_solution(module)
        assert trainer.global_step == 11
