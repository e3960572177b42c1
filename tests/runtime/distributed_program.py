"""The program of each rank in `test_distributed.py`. Arguments: `rank port output_directory`."""

import os
import sys

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from numpy.testing import assert_allclose
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

import spectre
from spectre.matrix.device_storage import DenseStorage
from spectre.parametric import ElasticGLM, ElasticLinear
from tests.data.test_streams import ShufflingLoader, force_storage_mode
from tests.device.fixtures import force_device
from tests.families.oracle import FAMILIES, make_family_problem
from tests.families.test_fitting import make_case
from tests.groups.test_fitting import make_case as make_group_case
from tests.oracle import make_regression
from tests.recording import record_calls
from tests.test_options import make_option_sets, make_problem

rank, port, output_directory = int(sys.argv[1]), sys.argv[2], sys.argv[3]
os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
os.environ |= {
    "RANK": str(rank),
    "LOCAL_RANK": str(rank),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
distributed.init_process_group("gloo")
group = distributed.group.WORLD


def assert_fits_match(actual, expected):
    assert_allclose(actual.coef, expected.coef, rtol=0, atol=1e-8)
    assert_allclose(actual.intercept, expected.intercept, rtol=0, atol=1e-8)
    assert np.all(actual.converged)


def check_arrays():
    for shape, split_index in (((90, 9), 17), ((30, 160), 22), ((90, 9), 0), ((90, 9), 90)):
        X, y = make_problem(shape)
        local_rows = slice(split_index, None) if rank else slice(split_index)
        for options in make_option_sets(*shape).values():
            local_options = options | {
                "weights": options.get("weights", np.ones(len(y)))[local_rows]
            }
            assert_fits_match(
                spectre.fit(X[local_rows], y[local_rows], 0.1, group=group, **local_options),
                spectre.fit(X, y, 0.1, **options),
            )
        for folds in (4, np.array(list("abc"))[np.arange(len(y)) * 3 // len(y)]):
            options = {"alphas": 9, "tol": 1e-14, "relax": 0.2, "l1_ratio": 0.9}
            expected = spectre.cross_validate(X, y, folds=folds, **options)
            local_folds = folds if np.isscalar(folds) else folds[local_rows]
            cv = spectre.cross_validate(
                X[local_rows], y[local_rows], folds=local_folds, group=group, **options
            )
            assert_fits_match(cv.path, expected.path)
            assert_allclose(cv.mean_error, expected.mean_error, rtol=1e-8)
            if len(y[local_rows]):
                assert_allclose(cv.predictions, expected.predictions[local_rows], atol=1e-7)


def check_feature_groups():
    for family in ("gaussian", "poisson"):
        X, y, options = make_group_case(family, "standardize", ratio=0.3)
        rows = slice(30, None) if rank else slice(30)
        assert_fits_match(
            spectre.fit(X[rows], y[rows], 0.1, group=group, tol=0, **options),
            spectre.fit(X, y, 0.1, tol=0, **options),
        )
    with pytest.raises(ValueError, match="different options"):
        spectre.fit(X, y, group=group, feature_groups=np.arange(12) // (2 + rank))


def check_device():
    for family in ("gaussian", "multinomial"):
        X, y, options = make_group_case(family, "standardize", ratio=0.3)
        rows, arguments = slice(30, None) if rank else slice(30), options | {"tol": 0}
        expected = spectre.cross_validate(X, y, [0.2, 0.1], folds=3, **arguments)
        with pytest.MonkeyPatch.context() as monkeypatch:
            force_device(monkeypatch, "cpu")
            uploads = record_calls(monkeypatch, DenseStorage, "__init__")
            cv = spectre.cross_validate(
                X[rows], y[rows], [0.2, 0.1], folds=3, group=group, device="cpu", **arguments
            )
        assert uploads
        assert_allclose(cv.mean_error, expected.mean_error, rtol=1e-6)


def check_families():
    for family, split_index in zip(FAMILIES[:-1], (17, 30, 0, 60, 90), strict=True):
        X, y, options = make_case(family, "all but joint")
        order = np.argsort(y, kind="stable")  # A rank then misses some classes.
        X, y, rows = X[order], y[order], slice(split_index, None) if rank else slice(split_index)
        options["tol"] = 0
        local_options = options | {name: options[name][rows] for name in ("weights", "offset")}
        expected = spectre.fit(X, y, 0.05, **options)
        assert_fits_match(
            spectre.fit(X[rows], y[rows], 0.05, group=group, **local_options), expected
        )
        batch = {"data": X[rows], "target": y[rows]} | {
            name: local_options[name] for name in ("weights", "offset")
        }
        batch_options = options | {"weights": None, "offset": None, "group": group}
        assert_fits_match(spectre.fit([batch], alpha=0.05, **batch_options), expected)
        for scoring in "deviance", "auc" if expected.classes is not None else "mae":
            arguments = {"alphas": [0.1, 0.03], "folds": 3, "scoring": scoring}
            cv = spectre.cross_validate(X[rows], y[rows], group=group, **arguments, **local_options)
            assert_allclose(
                cv.mean_error,
                spectre.cross_validate(X, y, **arguments, **options).mean_error,
                rtol=1e-6,
            )
        groups = np.arange(len(y)) % 11
        cv = spectre.cross_validate(
            X[rows], y[rows], [0.1], groups=groups[rows], group=group, **local_options
        )
        expected = spectre.cross_validate(X, y, [0.1], groups=groups, **options)
        assert_allclose(cv.mean_error, expected.mean_error, rtol=1e-6)
    X, y = make_family_problem("multinomial")
    module = ElasticGLM(model=torch.nn.Linear(7, 3), family="multinomial", alpha=0.05, device="cpu")
    module.fit(X[rank::2], y[rank::2], group=group)
    assert_allclose(
        module.weight.detach(), spectre.fit(X, y, 0.05, family="multinomial").coef, atol=1e-6
    )
    with pytest.raises(ValueError, match="in memory on one process"):
        spectre.fit(*make_family_problem("cox"), family="cox", group=group)


def check_streams():
    X, y = make_regression(151, 20)
    local_rows = slice(50, None) if rank else slice(50)
    expected, dataset = spectre.fit(X, y, 0.1), TensorDataset(torch.tensor(X), torch.tensor(y))
    for shuffle in (False, True):
        loader = DataLoader(dataset, 16, sampler=DistributedSampler(dataset, shuffle=shuffle))
        assert_fits_match(spectre.fit(loader, alpha=0.1, group=group), expected)
    assert_fits_match(spectre.fit([(X, y)] * rank, alpha=0.1, group=group), expected)
    assert_fits_match(
        spectre.fit(spectre.Moments().update(X[local_rows], y[local_rows]), alpha=0.1, group=group),
        expected,
    )
    expected_cv = spectre.cross_validate([(X, y)], alphas=5, tol=1e-14)
    for storage_mode in ("moments", "out_of_core"):
        with pytest.MonkeyPatch.context() as patch:
            force_storage_mode(patch, storage_mode if rank else "rows")
            cv = spectre.cross_validate(
                ShufflingLoader(X[local_rows], y[local_rows]), alphas=5, tol=1e-14, group=group
            )
        assert_allclose(cv.mean_error, expected_cv.mean_error, rtol=1e-8)


def check_invalid_input():
    X, y = make_regression()
    for failing_rank in (0, 1):
        is_failing = rank == failing_rank
        for arguments, options, message in (
            ((X * (np.nan if is_failing else 1), y), {}, "NaN"),
            ((X[:, is_failing:], y), {}, "columns on rank 0"),
            ((X, np.c_[y, y][:, is_failing:]), {}, "outputs on one rank"),
            ((X, y), {"alpha": -1 if is_failing else 1}, "alpha must be"),
            ((X, y), {"alpha": 1 + is_failing}, "different options"),
            ((X, y), {"alpha": 1e-3, "max_features": 1}, "max_features=1"),
            (([(X, y), (X[:, is_failing:], y)],), {}, "In batch 1"),
        ):
            with pytest.raises(ValueError, match=message):
                spectre.fit(*arguments, group=group, **options)
        with pytest.MonkeyPatch.context() as patch:
            force_storage_mode(patch, "out_of_core")
            with pytest.raises(ValueError, match="changed between"):
                spectre.fit(
                    ShufflingLoader(*make_regression(100, 30), noise=is_failing),
                    alpha=0.1,
                    group=group,
                )


def build_trainer(**options):
    return Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        max_epochs=1,
        logger=False,
        default_root_dir=output_directory,
        enable_progress_bar=False,
        **options,
    )


def check_training():
    X, y = map(torch.tensor, make_regression(53, 5))
    dataset, subset = TensorDataset(X, y), list(range(0, 50, 2))
    for options, rows in (
        ({"shuffle": True}, ...),
        ({"sampler": SubsetRandomSampler(subset)}, subset),
    ):
        module = ElasticLinear(
            model=torch.nn.Linear(5, 1).double(), alpha=0.1, standardize=True, device="cpu"
        )
        trainer = build_trainer()
        trainer.fit(module, DataLoader(dataset, 13, **options))
        expected = spectre.fit(X[rows], y[rows], 0.1, standardize=True)
        restored_module = ElasticLinear.load_from_checkpoint(
            trainer.checkpoint_callback.best_model_path
        )
        for model in (module, restored_module):
            assert_allclose(model.weight.detach().cpu()[0], expected.coef, atol=1e-8)
        for batch_size in (13, 10):
            metrics = trainer.validate(module, DataLoader(dataset, batch_size), verbose=False)[0]
            assert metrics["val_r2"] == pytest.approx(expected.score(X, y), rel=1e-6)


def check_final_step():
    X, y = map(torch.tensor, make_regression(53, 5))
    weights = (torch.arange(53) % 2).double()  # Without shuffling, rank 0 gets no weight at all.
    dataset = TensorDataset(X, weights, y)
    expected = spectre.fit(X, y, 0.1, weights=weights)
    for sampler, batch_limit in ((DistributedSampler(dataset, shuffle=False), None), (None, 1)):
        module = ElasticLinear(model=torch.nn.Linear(5, 1).double(), alpha=0.1, device="cpu")
        checkpoint = ModelCheckpoint(monitor="val_loss", mode="max", save_last="link")
        trainer = build_trainer(callbacks=[checkpoint], limit_train_batches=batch_limit)
        trainer.fit(module, DataLoader(dataset, 8, sampler=sampler), DataLoader(dataset, 8))
        for model in (module, ElasticLinear.load_from_checkpoint(checkpoint.last_model_path)):
            assert_allclose(model.weight.detach().cpu()[0], expected.coef, atol=1e-8)
        assert ElasticLinear.load_from_checkpoint(checkpoint.best_model_path).gap is None
        assert trainer.callback_metrics["val_r2"] == pytest.approx(expected.score(X, y, weights))
    if rank:
        module.model[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    with pytest.raises(ValueError, match="exact_finish=False"):
        build_trainer().fit(module, DataLoader(dataset, 8))


def check_rank_exit():
    def generate_batches():
        yield make_regression()
        if rank:
            os._exit(0)

    with pytest.raises(RuntimeError):
        spectre.fit(generate_batches(), group=group)


for scenario in (
    check_arrays,
    check_families,
    check_feature_groups,
    check_device,
    check_streams,
    check_invalid_input,
    check_training,
    check_final_step,
    check_rank_exit,
):
    scenario()
    print("passed", scenario.__name__.removeprefix("check_"), flush=True)
os._exit(0)
