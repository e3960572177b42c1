"""The private names of Lightning and torch that Spectre uses still exist and behave as expected."""

import inspect

import pytest
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch import nn
from torch.utils.data import SequentialSampler, default_collate

from spectre.parametric import DataBatch, ElasticLinear, private_api
from spectre.parametric.base import get_attached_trainer
from tests.parametric.factories import build_loader, build_module, build_trainer


def test_step_counters_and_averaged_models_are_reachable():
    callbacks = [EMAWeightAveraging(), StochasticWeightAveraging(1e-3, 1)]
    module, trainer = build_module(exact_finish=False), build_trainer(callbacks=callbacks)
    assert get_attached_trainer(module) is None
    trainer.fit(module, build_loader())
    assert get_attached_trainer(module) is trainer
    assert not private_api.is_in_training_step(module)
    assert len(list(private_api.get_averaged_models(trainer))) == 2
    assert private_api.get_total_batch_index(trainer) == 9
    private_api.increment_global_step(trainer)
    private_api.increment_logger_step(trainer)
    assert trainer.global_step == private_api.get_logger_step(trainer) == 11


def test_increment_global_step_supports_manual_optimization():
    module, trainer = build_module(), build_trainer()
    module.automatic_optimization = False
    trainer.strategy.connect(module)
    private_api.increment_global_step(trainer)
    assert trainer.global_step == 1


def test_is_in_training_step_is_true_only_in_that_hook():
    results = {}

    class RecordingModule(ElasticLinear):
        def on_train_batch_start(self, batch, batch_idx):
            results["on_train_batch_start"] = private_api.is_in_training_step(self)

        def training_step(self, batch, batch_idx):
            results["training_step"] = private_api.is_in_training_step(self)
            return super().training_step(batch, batch_idx)

    build_trainer(max_steps=1).fit(build_module(RecordingModule), build_loader())
    assert results == {"on_train_batch_start": False, "training_step": True}


def test_prepare_training_batch_calls_the_hooks_of_the_training_loop():
    calls = []

    class RecordingModule(ElasticLinear):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            calls.append("before")
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            calls.append("after")
            return batch

    trainer = build_trainer(max_steps=1, accelerator="cpu")
    trainer.fit(build_module(RecordingModule, exact_finish=False), build_loader())
    private_api.prepare_training_batch(trainer, next(iter(build_loader())))
    assert calls == ["before", "after", "before", "after"]


def test_run_validation_loop_logs_metrics_and_returns_to_training():
    trainer = build_trainer(max_epochs=1, accelerator="cpu")
    trainer.fit(build_module(exact_finish=False), build_loader(), build_loader())
    previous_loss = trainer.callback_metrics["val_loss"]
    private_api.run_validation_loop(trainer)
    assert trainer.callback_metrics["val_loss"] is not previous_loss
    assert trainer.training


def test_assigned_attributes_exist():
    assert vars(ModelCheckpoint())["_last_checkpoint_saved"] == ""
    assert vars(ModelCheckpoint())["_last_global_step_saved"] == 0
    assert build_trainer().fit_loop.epoch_loop.val_loop.restarting is False


@pytest.mark.parametrize("name", ["_save_topk_checkpoint", "_save_last_checkpoint"])
def test_checkpoint_methods_keep_their_signature(name):
    parameters = inspect.signature(getattr(ModelCheckpoint(), name)).parameters
    assert list(parameters) == ["trainer", "monitor_candidates"]


def test_load_from_checkpoint_is_rejected_on_an_instance():
    with pytest.raises(TypeError, match=f"{ElasticLinear.__name__}.*on an instance"):
        build_module().load_from_checkpoint("unused.ckpt")


def test_default_collate_uses_the_registered_function():
    assert default_collate([DataBatch(1.0, None, 2.0)]).weights is None
    assert default_collate([DataBatch({"mask": None})]).data == {"mask": None}


def test_distributed_wrapper_exposes_the_wrapped_sampler():
    sampler = SequentialSampler(range(4))
    assert DistributedSamplerWrapper(sampler, num_replicas=2, rank=0).dataset._sampler is sampler


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        lambda layer, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda layer, hook: nn.modules.module.register_module_forward_pre_hook(hook),
    ],
)
def test_forward_hooks_are_detected(register):
    layer = nn.Linear(1, 1)
    with register(layer, lambda *arguments: None):
        assert private_api.has_forward_hooks(layer)
    assert not private_api.has_forward_hooks(layer)
