"""`loss` and the exact solve use the same objective for all penalty options."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from numpy.testing import assert_allclose
from torch.utils.data import DataLoader, TensorDataset

import spectre
from spectre.parametric import ElasticLinear
from tests.oracle import make_regression

X, y = map(torch.tensor, make_regression(output_count=2))
X[:, 6] = 3.0
ALL_OPTIONS = {
    "standardize": True,
    "penalty_factor": [0, 2, np.inf, 1, 1, 1, 1, 1],
    "lower": -0.3,
    "upper": np.linspace(0, 1, 8),
    "joint": True,
}


def build_module(**options):
    return ElasticLinear(model=torch.nn.Linear(8, 2).double(), alpha=0.2, device="cpu", **options)


def build_trainer(root_directory):
    return Trainer(
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=root_directory,
        accelerator="cpu",
    )


@pytest.mark.parametrize(
    "options",
    [*({name: value} for name, value in ALL_OPTIONS.items()), ALL_OPTIONS],
    ids=[*ALL_OPTIONS, "all"],
)
def test_loss_matches_solver_objective(options, tmp_path):
    fit = spectre.fit(X, y, 0.2, **options)
    trainer, trained = build_trainer(tmp_path), build_module(**options)
    trainer.fit(trained, DataLoader(TensorDataset(X, y), 7, shuffle=True))
    path = trainer.checkpoint_callback.best_model_path
    loaded = ElasticLinear.load_from_checkpoint(path, weights_only=True)
    for module in (build_module(**options).fit(X, y), trained, loaded):
        assert_allclose(module.weight.detach(), fit.coef, atol=1e-10)
        half_losses = [module.loss(X[rows], target=y[rows]) for rows in (slice(30), slice(30, 60))]
        assert (sum(half_losses) / 2).item() == pytest.approx(fit.objective)
    untrained = build_module(**options)
    untrained.load_state_dict(trained.state_dict())
    loss = untrained.loss(X, target=y)
    loss.backward()
    assert loss.item() == pytest.approx(fit.objective)
    assert untrained.weight.grad.isfinite().all()


def test_training_respects_bounds_and_standardizes_with_full_dataset(tmp_path):
    module = build_module(**ALL_OPTIONS, exact_finish=False, optimizer_kwargs={"lr": 0.1})
    build_trainer(tmp_path).fit(module, DataLoader(TensorDataset(X, y), 1))
    weight = module.weight.detach().numpy()
    assert ((weight >= -0.3) & (weight <= ALL_OPTIONS["upper"])).all()
    assert not weight[:, [2, 6]].any()
    row_losses = [module.loss(X[[index]], target=y[[index]]).item() for index in range(60)]
    untrained = build_module(**ALL_OPTIONS)
    untrained.load_state_dict(module.state_dict())
    assert np.mean(row_losses) == pytest.approx(untrained.loss(X, target=y).item())


def test_fit_cv_uses_constructor_options():
    module = build_module(**ALL_OPTIONS)
    cv = module.fit_cv(X, y)
    assert_allclose(cv.best.coef, spectre.cross_validate(X, y, **ALL_OPTIONS).best.coef)
    assert module.loss(X, target=y).item() == pytest.approx(cv.best.objective)


def test_checkpoint_preserves_feature_names(tmp_path):
    table, trainer = pd.DataFrame(X.numpy()).add_prefix("x"), build_trainer(tmp_path)
    module = build_module().fit(table, y)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "named.ckpt")
    loaded = ElasticLinear.load_from_checkpoint(tmp_path / "named.ckpt", weights_only=True)
    assert_allclose(loaded.predict(table.iloc[:, ::-1]), module.predict(X))


def test_inconsistent_options_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="2 values, but X has 8"):
        build_module(penalty_factor=[1, 2])
    with pytest.raises(ValueError, match="relax"):
        build_module().fit_cv(X, y, relax=[0, 1])
    with pytest.raises(ValueError, match="lower is part of the module's loss"):
        build_module().fit_cv(X, y, lower=0)
    with pytest.raises(ValueError, match="standardize needs a pass"):
        build_trainer(tmp_path).fit(
            build_module(standardize=True, exact_finish=False), iter([(X, y)])
        )
