"""`ElasticGLM`: its loss, exact solve, metrics and checkpoints."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import spectre
from spectre.parametric import ElasticGLM, ElasticLinear
from tests.families.oracle import FAMILIES, make_family_problem

MODULE_FAMILIES = ["gaussian", *FAMILIES[:-1]]


def make_module(family, dtype=torch.float64, **options):
    torch.manual_seed(0)
    layer = nn.Linear(7, 3 if family == "multinomial" else 1, dtype=dtype)
    return ElasticGLM(model=layer, family=family, **{"alpha": 0.03} | options)


def make_trainer(**options):
    return Trainer(
        max_epochs=2,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def make_loader(X, y):
    order = np.argsort(y)  # Most batches have one class.
    return DataLoader(TensorDataset(torch.tensor(X[order]), torch.tensor(y[order])), 13)


@pytest.mark.parametrize("options", [{}, {"standardize": True, "joint": True, "upper": 0.2}])
@pytest.mark.parametrize("family", MODULE_FAMILIES)
def test_fit_loss_and_score_match_functional_fit(family, options):
    (X, y), weights = make_family_problem(family), np.arange(80) % 3 + 0.5
    module = make_module(family, **options).fit(X, y, weights=weights)
    fit = spectre.fit(X, y, 0.03, family=family, weights=weights, **options)
    assert_allclose(module(X).detach().cpu().squeeze(1), fit.decision_function(X), atol=1e-9)
    assert_allclose(module.predict(X).cpu().squeeze(-1), fit.predict(X), atol=1e-9)
    assert module.loss(X, weights, y).item() == pytest.approx(fit.objective)
    assert module.score(X, y, weights=weights).item() == pytest.approx(fit.score(X, y, weights))
    assert 0 <= module.gap < 1e-9
    if fit.classes is not None:
        assert_allclose(module.predict_proba(X).cpu(), fit.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("family", MODULE_FAMILIES)
def test_trainer_ends_at_optimum_and_logs_metrics_of_whole_dataset(family, tmp_path):
    X, y = make_family_problem(family)
    module, trainer = make_module(family, standardize=True), make_trainer()
    trainer.fit(module, make_loader(X, y), make_loader(X, y))
    fit = spectre.fit(X, y, 0.03, family=family, standardize=True)
    assert_allclose(module.weight.detach().squeeze(0), fit.coef, atol=1e-6)
    null_loss, score = spectre.fit(X, y, 1e9, family=family).objective, fit.score(X, y)
    expected = {"val_d2": score, "val_loss": (1 - score) * null_loss}
    if fit.classes is not None:
        expected["val_accuracy"] = np.mean(fit.predict(X) == y)
    actual = {
        name: value.item() for name, value in trainer.callback_metrics.items() if "val" in name
    }
    assert actual == pytest.approx(expected, rel=1e-5)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = ElasticGLM.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    assert (loaded.family, loaded.gap) == (family, module.gap)
    assert torch.equal(loaded(X).cpu(), module(X))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:.*cannot hold")
def test_gap_bounds_error_of_rounded_weights(dtype):
    X, y = make_family_problem("multinomial")
    module, fit = (
        make_module("multinomial", dtype).fit(X, y),
        spectre.fit(X, y, 0.03, family="multinomial"),
    )
    gap = module.gap
    assert (
        module.double().loss(X, target=y).item() - fit.objective
        <= gap
        < 1e3 * torch.finfo(dtype).eps ** 2
    )


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("family", ["poisson", "multinomial"])
def test_frozen_parameter_is_kept_and_other_is_optimal(family, name):
    (X, y), module = make_family_problem(family), make_module(family, l1_ratio=0)
    frozen = getattr(module, name).requires_grad_(False)
    original = frozen.clone()
    module.fit(X, y).loss(X, target=y).backward()
    assert torch.equal(frozen, original)
    assert getattr(module, "bias" if name == "weight" else "weight").grad.abs().max() < 1e-6


def test_fit_cv_stores_selected_fit():
    (X, y), module = make_family_problem("multinomial"), make_module("multinomial")
    cv = module.fit_cv(make_loader(X, y), alphas=10, scoring="misclassification")
    assert module.alpha == cv.best.alpha
    assert_allclose(module(X).detach().cpu(), cv.best.decision_function(X), atol=1e-12)


def test_overridden_loss_is_rejected_and_wrapper_is_accepted():
    class ScaledGLM(ElasticGLM):
        factor = 2

        def loss(self, X, weights=None, target=None):
            return self.factor * super().loss(X, weights, target)

    X, y = make_family_problem("multinomial")
    module = ScaledGLM(model=nn.Linear(7, 3), family="multinomial", alpha=0.1)
    with pytest.raises(ValueError, match="exact_finish=False"):
        module.fit(X, y)
    module.factor = 1
    assert module.fit(X, y).gap < 1e-6


def test_invalid_input_names_cause(tmp_path):
    X, y = make_family_problem("multinomial")
    with pytest.raises(ValueError, match="family='cox'"):
        make_module("cox")
    for call in lambda module: module.fit(X, y + 1), lambda module: module.loss(X, target=y + 1):
        with pytest.raises(ValueError, match=r"y\[2\] is 3.*not among"):
            call(make_module("multinomial"))
    with pytest.raises(ValueError, match="no row of class 2"):
        make_module("multinomial").fit(X, y % 2)
    with pytest.raises(ValueError, match=r"must be positive .* y\[0\] is 0"):
        make_module("gamma").loss(X, target=y)
    make_module("poisson").save_checkpoint(tmp_path / "glm.ckpt")
    with pytest.raises(ValueError, match="has family='poisson'"):
        ElasticLinear.load_from_checkpoint(tmp_path / "glm.ckpt")
