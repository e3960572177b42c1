"""ElasticLinear with a Lightning Trainer."""

import itertools
import signal
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes
from sklearn.metrics import r2_score
from torch import nn
from torch.utils import data

from spectre.parametric import DataBatch, ElasticLinear
from tests.oracle import fit_sklearn_reference
from tests.parametric.factories import (
    EXPECTED_COEF,
    X,
    Y,
    build_loader,
    build_module,
    build_trainer,
    get_coef,
)


class RowStream(data.IterableDataset):
    def __init__(self, is_infinite=False):
        self.is_infinite = is_infinite

    def __iter__(self):
        rows = zip(X, Y, strict=True)
        return itertools.cycle(rows) if self.is_infinite else rows


class CustomOptimizer(torch.optim.SGD):
    """X_diabetes stub of a third-party optimizer."""


def test_trainer_fit_matches_scikit_learn_on_unscaled_diabetes():
    X_diabetes, y = load_diabetes(return_X_y=True, scaled=False)
    module = ElasticLinear(model=nn.Linear(10, 1), alpha=10.0)
    Trainer(max_epochs=2, devices=1).fit(
        module, build_loader(X_diabetes, y, shuffle=True, drop_last=True)
    )
    expected = fit_sklearn_reference(X_diabetes, y, 10.0)
    assert (expected.coef_ == 0).any()
    assert_array_equal(get_coef(module) == 0, expected.coef_ == 0)
    assert_allclose(get_coef(module), expected.coef_, rtol=1e-6)
    assert module.bias.item() == pytest.approx(expected.intercept_, rel=1e-6)
    assert module.score(X_diabetes, y).item() == pytest.approx(
        expected.score(X_diabetes, y), abs=1e-6
    )
    with warnings.catch_warnings(action="error"):
        assert module.training_step((X_diabetes, y), 0).isfinite()


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer_fn": "SGD", "optimizer_kwargs": {"lr": 0.01, "weight_decay": 0.5}},
        {"optimizer_fn": "AdamW"},
        {"optimizer_fn": "LBFGS"},
        {"optimizer_fn": CustomOptimizer},
        {"lr_scheduler_fn": "CosineAnnealingLR", "lr_scheduler_kwargs": {"T_max": 2}},
    ],
)
def test_exact_finish_is_independent_of_optimizer(options):
    module = build_module(**options)
    build_trainer().fit(module, build_loader())
    assert_allclose(get_coef(module), EXPECTED_COEF, atol=1e-10)


@pytest.mark.parametrize(
    ("scheduler", "options", "expected_lr"),
    [
        ("StepLR", {"step_size": 1, "gamma": 0.5}, 1e-3 / 16),
        (torch.optim.lr_scheduler.LambdaLR, {"lr_lambda": lambda epoch: epoch}, 4e-3),
        ("CyclicLR", {"base_lr": 0, "max_lr": 0.01, "step_size_up": 20}, 0.01),
        ("ReduceLROnPlateau", {"patience": 0, "threshold": 0.9}, 1e-6),
    ],
)
@pytest.mark.parametrize("has_validation", [False, True])
def test_scheduler_updates_learning_rate(scheduler, options, expected_lr, has_validation):
    trainer = build_trainer(max_epochs=4)
    trainer.fit(
        build_module(lr_scheduler_fn=scheduler, lr_scheduler_kwargs=options),
        build_loader(),
        build_loader() if has_validation else None,
    )
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(expected_lr)


def test_plateau_scheduler_steps_only_on_validation_epochs():
    trainer = build_trainer(max_epochs=4, check_val_every_n_epoch=2)
    options = {"patience": 0, "threshold": 0.9}
    trainer.fit(
        build_module(lr_scheduler_fn="ReduceLROnPlateau", lr_scheduler_kwargs=options),
        build_loader(),
        build_loader(),
    )
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-4)


def test_disabled_exact_finish_keeps_optimizer_weights():
    module = build_module(exact_finish=False, optimizer_kwargs={"lr": 0.05})
    trainer = build_trainer(max_epochs=10)
    initial_loss = module.loss(X, target=Y)
    trainer.fit(module, build_loader())
    assert module.loss(X, target=Y) < initial_loss / 2
    assert (get_coef(module) != 0).all()
    assert module.gap is None
    assert ElasticLinear.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path
    ).is_trained


@pytest.mark.parametrize(
    ("options", "row_count"),
    [
        ({"limit_train_batches": 2}, 32),
        ({"limit_train_batches": 0.6}, 48),
        ({"limit_train_batches": 100}, 70),
        ({"max_steps": 2, "max_epochs": None}, 70),
    ],
)
def test_exact_finish_respects_batch_limit(options, row_count):
    module = build_module()
    build_trainer(**options).fit(module, build_loader())
    assert_allclose(
        get_coef(module), fit_sklearn_reference(X[:row_count], Y[:row_count], 0.2).coef_, atol=1e-10
    )


@pytest.mark.parametrize(
    ("is_infinite", "options", "row_count"),
    [
        (False, {"max_epochs": 1}, 70),
        (False, {"max_steps": 2}, 70),
        (True, {"limit_train_batches": 3}, 48),
    ],
)
def test_exact_finish_reads_iterable_dataset(is_infinite, options, row_count):
    module = build_module()
    build_trainer(**options).fit(
        module, data.DataLoader(RowStream(is_infinite), 16, drop_last=True)
    )
    assert_allclose(
        get_coef(module), fit_sklearn_reference(X[:row_count], Y[:row_count], 0.2).coef_, atol=1e-10
    )


class ShuffledStream(data.IterableDataset):
    def __iter__(self):
        return ((X[index], Y[index]) for index in torch.randperm(70))


@pytest.mark.parametrize("is_stream", [False, True])
def test_batch_limit_with_shuffling_solves_on_all_rows(is_stream):
    module = build_module()
    loader = data.DataLoader(ShuffledStream(), 16) if is_stream else build_loader(shuffle=True)
    build_trainer(limit_train_batches=1).fit(module, loader)
    assert_allclose(get_coef(module), EXPECTED_COEF, atol=1e-10)


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-6), ("bf16-true", 2e-2)])
def test_transfer_hook_receives_batches_in_the_trainer_precision(precision, tolerance):
    class ProjectingModule(ElasticLinear):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] @ torch.eye(6, dtype=self.weight.dtype), batch[1]

    module = build_module(ProjectingModule, model=nn.Linear(6, 1))
    loader = build_loader(X.astype(np.float32), Y.astype(np.float32))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        build_trainer(precision=precision).fit(module, loader)
    assert_allclose(get_coef(module), EXPECTED_COEF, atol=tolerance)


def test_dict_batches_with_leading_dimensions_work_in_every_loop():
    weights = np.linspace(0.5, 2, 70)
    arrays = X.reshape(10, 7, 6), weights.reshape(10, 7), Y.reshape(10, 7)
    expected = fit_sklearn_reference(X, Y, 0.2, weights=weights)
    tuples = [DataBatch(*item) for item in zip(*arrays, strict=True)]
    for items in (tuples, [item._asdict() for item in tuples]):
        module, trainer, loader = build_module(), build_trainer(), data.DataLoader(items, 4)
        trainer.fit(module, loader, loader)
        assert_allclose(get_coef(module), expected.coef_, atol=1e-10)
        assert trainer.callback_metrics["val_r2"] == pytest.approx(expected.score(X, Y, weights))
        predictions = torch.cat(trainer.predict(module, loader))
        assert_allclose(predictions, expected.predict(X).reshape(10, 7, 1))
    module = build_module().fit(arrays[0], arrays[2], weights=arrays[1])
    assert_allclose(get_coef(module), expected.coef_, atol=1e-10)
    assert module.score(arrays[0], arrays[2]).item() == pytest.approx(expected.score(X, Y))


def test_several_evaluation_loaders_get_separate_metrics():
    module, trainer = build_module(), build_trainer()
    loaders = [build_loader(), build_loader(X[:20], Y[:20])]
    trainer.fit(module, build_loader(), loaders)
    metrics = dict(trainer.callback_metrics) | trainer.test(module, loaders, verbose=False)[0]
    for stage in ("val", "test"):
        assert metrics[f"{stage}_r2"] == pytest.approx(module.score(X, Y).item())
        expected = module.score(X[:20], Y[:20]).item()
        assert metrics[f"{stage}_r2/dataloader_idx_1"] == pytest.approx(expected)


def test_sampler_weights_multiply_row_weights():
    sampler_weights, weights = np.arange(70) % 3, 1.0 * (np.arange(70) >= 16) + (np.arange(70) > 50)
    module = build_module()
    build_trainer().fit(
        module, build_loader(X, weights, Y, sampler=data.WeightedRandomSampler(sampler_weights, 20))
    )
    assert_allclose(
        get_coef(module),
        fit_sklearn_reference(X, Y, 0.2, weights=sampler_weights * weights).coef_,
        atol=1e-10,
    )
    # All weights of the first batch are zero.
    build_trainer().fit(module, build_loader(X, weights, Y), build_loader(X, weights, Y))
    assert_allclose(
        get_coef(module), fit_sklearn_reference(X, Y, 0.2, weights=weights).coef_, atol=1e-10
    )


def test_exact_finish_applies_data_module_transfer_hook():
    class DoublingDataModule(LightningDataModule):
        def train_dataloader(self):
            return data.DataLoader(
                [DataBatch(row, None, y) for row, y in zip(X, Y, strict=True)], 16
            )

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch._replace(data=2 * batch.data)

    module = build_module()
    build_trainer().fit(module, datamodule=DoublingDataModule())
    assert_allclose(get_coef(module), fit_sklearn_reference(2 * X, Y, 0.2).coef_, atol=1e-10)


def test_exact_finish_is_skipped_on_fast_dev_run_and_interrupt():
    class InterruptCallback(Callback):
        def on_train_epoch_end(self, *_):
            raise KeyboardInterrupt

    module = build_module()
    build_trainer(fast_dev_run=True).fit(module, build_loader())
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        build_trainer(callbacks=[InterruptCallback()]).fit(module, build_loader())
    signal.signal(signal.SIGINT, handler)
    assert module.gap is None
    assert (get_coef(module) != 0).all()


class HuberModule(ElasticLinear):
    def loss(self, X, weights=None, target=None):
        return nn.functional.huber_loss(self(X)[:, 0], target)


@pytest.mark.parametrize(
    ("arguments", "build_batches", "options"),
    [
        ({"module_class": HuberModule}, build_loader, {}),
        ({"loss_kwargs": {"sign": -1}}, build_loader, {}),
        ({}, lambda: data.DataLoader(RowStream(True), 16), {"max_steps": 3, "max_epochs": None}),
        ({}, lambda: iter(build_loader()), {}),
    ],
)
def test_unsolvable_configuration_is_rejected_before_training(arguments, build_batches, options):
    module = build_module(**arguments)
    initial_coef = get_coef(module).copy()
    with pytest.raises(ValueError, match="exact_finish=False"):
        build_trainer(**options).fit(module, build_batches())
    assert_array_equal(get_coef(module), initial_coef)
    module.exact_finish = False
    build_trainer(**options).fit(module, build_batches())
    assert module.is_trained


def test_evaluation_metrics_cover_full_dataset():
    weights = np.linspace(0, 1, 70)
    module = build_module().fit(X, Y)
    prediction = module.predict(X).cpu().numpy()[:, 0]
    mse = np.average((Y - prediction) ** 2, weights=weights)
    for stage, evaluate in [("val", build_trainer().validate), ("test", build_trainer().test)]:
        for _ in range(2):
            (metrics,) = evaluate(module, build_loader(X, weights, Y), verbose=False)
            assert metrics[f"{stage}_mse"] == metrics[f"{stage}_loss"] == pytest.approx(mse)
            assert metrics[f"{stage}_r2"] == pytest.approx(
                r2_score(Y, prediction, sample_weight=weights)
            )
    for batches in (build_loader(), build_loader(X), data.DataLoader(torch.tensor(X), 16)):
        assert_allclose(torch.cat(build_trainer().predict(module, batches))[:, 0], prediction)


def test_checkpoint_loads_with_weights_only_and_resumes():
    module = build_module(
        alpha=np.float32(0.25),
        l1_ratio=np.float64(0.75),
        loss_kwargs={"sign": np.float64(2)},
        optimizer_fn=CustomOptimizer,
        optimizer_kwargs={"lr": np.float64(0.01)},
        lr_scheduler_fn="MultiStepLR",
        lr_scheduler_kwargs={"milestones": np.array([1, 3])},
    )
    module.bias.requires_grad_(False)
    trainer = build_trainer()
    trainer.fit(module, build_loader())
    path = trainer.checkpoint_callback.best_model_path
    torch.load(path, weights_only=True)
    loaded = ElasticLinear.load_from_checkpoint(path, weights_only=True)
    assert (loaded.alpha, loaded.l1_ratio, loaded.loss_fn.sign) == (0.25, 0.75, 2)
    assert loaded.weight.dtype == torch.float64
    assert loaded.is_trained
    assert torch.equal(loaded.cpu()(X), module(X))
    resumed_trainer = build_trainer(max_epochs=4)
    resumed_trainer.fit(loaded, build_loader(), ckpt_path=path)
    assert (type(resumed_trainer.optimizers[0]), resumed_trainer.global_step) == (
        CustomOptimizer,
        22,
    )
    assert_allclose(get_coef(loaded), get_coef(module), atol=1e-12)


def test_checkpoint_omits_callables_and_training_requires_them():
    options = {"lr_lambda": lambda epoch: np.exp(-epoch)}
    trainer = build_trainer()
    trainer.fit(
        build_module(lr_scheduler_fn="LambdaLR", lr_scheduler_kwargs=options), build_loader()
    )
    loaded = ElasticLinear.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path, weights_only=True
    )
    assert_allclose(get_coef(loaded), EXPECTED_COEF, atol=1e-10)
    with pytest.raises(ValueError, match="pass lr_scheduler_kwargs"):
        build_trainer().fit(loaded, build_loader())


def test_load_from_checkpoint_reads_format_1():
    loaded = ElasticLinear.load_from_checkpoint(Path(__file__).with_name("format-1.ckpt"))
    assert_allclose(get_coef(loaded), EXPECTED_COEF, atol=1e-10)
    assert (loaded.alpha, loaded.is_trained) == (0.2, True)
    assert 0 <= loaded.gap < 1e-12


def test_load_from_checkpoint_rejects_newer_format():
    checkpoint = torch.load(Path(__file__).with_name("format-1.ckpt"))
    checkpoint["spectre"]["format"] = 99
    torch.save(checkpoint, "later.ckpt")
    with pytest.raises(ValueError, match="Upgrade"):
        ElasticLinear.load_from_checkpoint("later.ckpt")


def test_device_and_dtype_are_read_from_the_parameters():
    module = build_module().fit(X, Y)
    # Converting the layer directly leaves `module.dtype` stale, as a Trainer's teardown can.
    module.model[0].float()
    assert module(X).dtype == torch.float32
    module.model[0].to("meta")
    assert module(X).is_meta
