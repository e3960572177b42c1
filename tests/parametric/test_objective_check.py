"""A loss that differs from the solver's objective is rejected, and an equal one is accepted."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from numpy.testing import assert_allclose, assert_array_equal

import spectre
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


class AbsoluteErrorStep(ElasticLinear):
    def training_step(self, batch, batch_idx):
        return (self(batch[0])[:, 0] - batch[1]).abs().mean()


class InPlaceScalingStep(ElasticLinear):
    def training_step(self, batch, batch_idx):
        batch[0].mul_(2)
        return super().training_step(batch, batch_idx)


class SkippingStep(ElasticLinear):
    def training_step(self, batch, batch_idx):
        return None


class ExtraPenaltyStep(ElasticLinear):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.weight.abs().sum()


class EquivalentStep(ElasticLinear):
    def training_step(self, batch, batch_idx):
        residual = batch[0] @ self.weight[0] + self.bias - batch[1]
        penalty = 0.1 * self.weight.abs().sum() + 0.05 * self.weight.square().sum()
        return {"loss": residual.square().mean() / 2 + penalty}


class LoggingLoss(ElasticLinear):
    def loss(self, X, weights=None, target=None):
        self.log("weight_norm", self.weight.norm())
        return super().loss(X, weights, target)


class ManualStep(ElasticLinear):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize(
    "module_class", [AbsoluteErrorStep, InPlaceScalingStep, SkippingStep, ExtraPenaltyStep]
)
def test_changed_training_step_is_rejected_before_the_first_update(module_class):
    module = build_module(module_class)
    initial_coef = get_coef(module).copy()
    with pytest.raises(ValueError, match=r"training_step.*exact_finish=False"):
        build_trainer().fit(module, build_loader())
    assert_array_equal(get_coef(module), initial_coef)


def test_extra_penalty_is_rejected_despite_zero_initial_weights():
    module = build_module(ExtraPenaltyStep)
    torch.nn.init.zeros_(module.weight)
    with pytest.raises(ValueError, match="exact_finish=False"):
        build_trainer(max_epochs=1).fit(module, build_loader())


@pytest.mark.parametrize(
    "solve",
    [
        lambda module: build_trainer(max_steps=1).fit(module, build_loader()),
        lambda module: module.fit(X, Y),
        lambda module: module.fit(build_loader()),
        lambda module: module.fit(spectre.Moments().update(X, Y)),
        lambda module: module.fit_cv(X, Y),
    ],
)
def test_forward_hook_is_rejected_only_if_it_changes_the_output(solve):
    module = build_module()
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)
    handle = module.model[0].register_forward_hook(lambda layer, inputs, output: output.relu())
    with pytest.raises(ValueError, match="exact_finish=False"):
        solve(module)
    assert not module.weight.any()
    handle.remove()
    module.model[0].register_forward_hook(lambda layer, inputs, output: None)
    solve(module)
    assert module.gap is not None


@pytest.mark.parametrize(
    ("module_class", "options"),
    [
        (EquivalentStep, {"precision": "64-true"}),
        (EquivalentStep, {"accumulate_grad_batches": 3}),
        (EquivalentStep, {"precision": "bf16-mixed"}),
        (
            ElasticLinear,
            {
                "plugins": MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu")),
                "accelerator": "cpu",
            },
        ),
        (LoggingLoss, {}),
        (ManualStep, {}),
    ],
)
def test_equivalent_objective_is_accepted(module_class, options):
    module = build_module(module_class, model=torch.nn.Linear(6, 1))
    build_trainer(**options).fit(module, build_loader(X.astype("f4"), Y.astype("f4")))
    assert_allclose(get_coef(module), EXPECTED_COEF, atol=1e-6)
    assert_allclose(get_coef(module.fit(X, Y)), EXPECTED_COEF, atol=1e-6)


def test_compiled_module_is_accepted():
    module = build_module()
    build_trainer().fit(torch.compile(module, backend="eager"), build_loader(), build_loader())
    assert_allclose(get_coef(module), EXPECTED_COEF, atol=1e-10)
