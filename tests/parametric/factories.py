"""Shared data, and factories for modules, loaders and Trainers."""

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils import data

from spectre.parametric import ElasticLinear
from tests.oracle import fit_sklearn_reference, make_regression

X, Y = make_regression(70, 6)
EXPECTED_COEF = fit_sklearn_reference(X, Y, 0.2).coef_
QUIET_OPTIONS = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def build_module(module_class=ElasticLinear, **options):
    return module_class(**{"model": nn.Linear(6, 1, dtype=torch.float64), "alpha": 0.2, **options})


def build_loader(*arrays, **options):
    return data.DataLoader(data.TensorDataset(*map(torch.tensor, arrays or (X, Y))), 16, **options)


def build_trainer(**options):
    return Trainer(**{"max_epochs": 2, "devices": 1, **QUIET_OPTIONS, **options})


def get_coef(module):
    return module.weight.detach().cpu().double().numpy()[0]
