"""ElasticLinear without a Trainer."""

import copy
import inspect
import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import spectre
from spectre.parametric import DataBatch, ElasticLinear, MSELoss, Parametric
from tests.oracle import compute_reference_gap, fit_sklearn_reference, make_regression

X, Y = make_regression(60, 8, output_count=2)
WEIGHTS = np.linspace(0, 2, 60)


def build_module(output_count=2, bias=True, **options):
    return ElasticLinear(
        model=nn.Linear(8, output_count, bias, dtype=torch.float64), alpha=0.2, **options
    )


def to_numpy(tensor):
    return tensor.detach().cpu().numpy()


class Wrapper(nn.Module):
    def __init__(self, layer, activation=lambda output: output):
        super().__init__()
        self.layer, self.activation = layer, activation

    def forward(self, X):
        return self.activation(self.layer(X))


def test_training_step_and_score_work_without_trainer():
    module = ElasticLinear(model=nn.Linear(10, 1), alpha=0.1, l1_ratio=0.5)
    data, y = torch.randn(100, 10), torch.randn(100, 1)
    with warnings.catch_warnings(action="error"):
        assert module.training_step((data, torch.ones(100), y), 0).requires_grad
    with pytest.raises(RuntimeError, match="is_trained = True"):
        module.score(data, target=y)
    module.is_trained = True
    assert module.score(data, target=y).shape == ()
    assert not module.score(data, y).requires_grad


def test_constructor_is_keyword_only_with_documented_defaults():
    parameters = inspect.signature(ElasticLinear).parameters
    assert all(parameter.kind is parameter.KEYWORD_ONLY for parameter in parameters.values())
    defaults = [1.0, 0.5, *[None] * 5, "cuda", True, False, None, None, None, False, None, 0.0]
    assert [parameter.default for parameter in parameters.values()][1:] == defaults
    module = build_module()
    assert isinstance(module, Parametric)
    assert isinstance(module.loss_fn, MSELoss)
    assert (module.alpha, module.l1_ratio, module.is_trained, module.gap) == (0.2, 0.5, False, None)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        nn.Sequential,
        lambda layer: [layer],
        lambda layer: {"head": layer},
        lambda layer: nn.ModuleDict({"a": layer}),
        lambda layer: {"head": nn.Sequential(layer)},
        lambda layer: [[{"a": nn.ModuleList([layer])}], []],
        Wrapper,
        lambda layer: nn.Sequential(Wrapper(nn.Sequential(layer))),
    ],
)
def test_fit_updates_wrapped_layer_in_place(wrap):
    layer = nn.Linear(8, 2)
    module = ElasticLinear(model=wrap(layer), alpha=0.2, device="cpu").fit(X, Y)
    assert len(module.model) == 1
    assert module.weight is layer.weight
    assert module.bias is layer.bias
    assert_allclose(to_numpy(layer.weight), fit_sklearn_reference(X, Y, 0.2).coef_, atol=1e-6)
    data = torch.tensor(X).float()
    for predict in (module, module.model, module.predict, module.forward_step):
        assert torch.equal(predict(data), layer(data))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": []}, ValueError, "0 layers"),
        ({"model": nn.Sequential(nn.Linear(2, 2), nn.ReLU())}, ValueError, "2 layers"),
        ({"model": {key: nn.Linear(2, 2) for key in "abc"}}, ValueError, "3 layers"),
        ({"model": {"a": [nn.Linear(2, 2), Wrapper(nn.Linear(2, 2))]}}, ValueError, "2 layers"),
        ({"model": Wrapper(nn.Linear(2, 2), torch.relu)}, ValueError, "Wrapper changes"),
        ({"model": nn.ReLU()}, ValueError, "has 0"),
        ({"model": "linear"}, TypeError, "torch modules"),
        *[({"alpha": invalid}, ValueError, "alpha") for invalid in (0, -1, np.nan, np.inf)],
        *[({"l1_ratio": invalid}, ValueError, "l1_ratio") for invalid in (-0.1, 1.1, np.nan)],
        *[
            ({name: invalid}, TypeError, name)
            for name in ("alpha", "l1_ratio")
            for invalid in ("1", True, None)
        ],
        ({"loss_kwargs": "sum"}, TypeError, "loss_kwargs"),
        ({"loss_kwargs": {"reduce": "max"}}, ValueError, "reduce"),
        ({"optimizer_fn": "Adamm"}, ValueError, "Did you mean 'Adam"),
        ({"optimizer_fn": 3}, TypeError, "optimizer_fn"),
        ({"lr_scheduler_fn": "steplr"}, ValueError, "Did you mean 'StepLR'"),
        ({"device": "cdua"}, ValueError, "Did you mean 'cuda'"),
    ],
)
def test_constructor_rejects_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ElasticLinear(**{"model": nn.Linear(2, 1), **options})


def test_loss_matches_reference_objective():
    module = build_module(l1_ratio=0.3)
    expected = compute_reference_gap(
        X, Y, to_numpy(module.weight), to_numpy(module.bias), 0.2, 0.3, WEIGHTS
    )[0].sum()
    assert module.loss(X, WEIGHTS, Y).item() == pytest.approx(expected)
    for batch in [DataBatch(X, WEIGHTS, Y), (X, WEIGHTS[:, None], Y), [X, WEIGHTS, Y]]:
        assert module.training_step(batch, 0).item() == pytest.approx(expected)
    assert module.training_step((X, Y), 0) == module.loss(X, target=Y)


def test_loss_and_score_step_treat_1d_target_as_one_output():
    module = build_module(output_count=1)
    assert module.loss(X, target=Y[:, 0]) == module.loss(X, target=Y[:, :1])
    assert module.score_step(X, target=Y[:, 0]) == module.score_step(X, target=Y[:, :1])


@pytest.mark.parametrize("method", ["loss", "score_step"])
def test_loss_and_score_step_reject_invalid_data(method):
    step = getattr(build_module(), method)
    X_with_nan = X.copy()
    X_with_nan[4, 1] = np.nan
    for arguments, message in [
        ((X,), "target is required"),
        ((X_with_nan, None, Y), r"NaN at X\[4, 1\]"),
        ((X, None, X_with_nan[:, :2]), r"NaN at target\[4, 1\]"),
        ((X, -WEIGHTS, Y), "negative"),
        ((X, 0 * WEIGHTS, Y), "all zero"),
        ((X, None, Y[1:]), "60 rows, but the target has 59"),
        ((X[0], None, Y[0]), r"shape \(n, in\)"),
        ((X[:0], None, Y[:0]), "no rows"),
        ((X[:, :3], None, Y), "3 columns, but the layer takes 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            step(*arguments)


@pytest.mark.parametrize("bias", [True, False])
def test_fit_matches_reference_for_tensors_and_loader(bias):
    expected = fit_sklearn_reference(X, Y, 0.2, weights=WEIGHTS, intercept=bias)
    data, weights, y = map(torch.tensor, (X, WEIGHTS, Y))
    loader = DataLoader(TensorDataset(data, weights, y), 16, shuffle=True, drop_last=True)
    for module in (
        build_module(bias=bias).fit(data, y, weights=weights),
        build_module(bias=bias).fit(loader),
    ):
        assert_allclose(to_numpy(module(X)), expected.predict(X), atol=1e-9)
        assert module.score(X, Y, weights=WEIGHTS).item() == pytest.approx(
            expected.score(X, Y, WEIGHTS)
        )
        assert 0 <= module.gap < 1e-12
        assert (module.bias is None) != bias


def test_fit_accepts_loader_of_unweighted_data_batches():
    items = [
        DataBatch(torch.tensor(row), None, torch.tensor(y)) for row, y in zip(X, Y, strict=True)
    ]
    module = build_module().fit(DataLoader(items, 16))
    assert_allclose(to_numpy(module.weight), fit_sklearn_reference(X, Y, 0.2).coef_, atol=1e-10)


@pytest.mark.parametrize("loss_kwargs", [{}, {"reduce": "sum"}, {"sign": 3.0}])
@pytest.mark.parametrize("frozen_name", [None, "weight", "bias"])
def test_fit_minimizes_loss_for_loss_kwargs_and_frozen_parameters(loss_kwargs, frozen_name):
    module = build_module(loss_kwargs=loss_kwargs)
    if frozen_name:
        initial_value = getattr(module, frozen_name).requires_grad_(False).clone()
    module.fit(X, Y, weights=WEIGHTS).loss(X, WEIGHTS, Y).backward()
    if frozen_name:
        assert torch.equal(getattr(module, frozen_name), initial_value)
    if frozen_name != "bias":
        assert module.bias.grad.abs().max() < 1e-10
    if frozen_name != "weight":
        gradient_bound = torch.where(module.weight == 0, 0.2 * 0.5, 0.0)
        assert (module.weight.grad.abs() <= gradient_bound + 1e-10).all()


def test_fit_rejects_data_that_mismatches_layer_shape():
    with pytest.raises(ValueError, match="1 outputs, but the layer gives 2"):
        build_module().fit(X, Y[:, 0])
    with pytest.raises(ValueError, match="3 columns, but the layer takes 8"):
        build_module().fit(X[:, :3], Y)


def test_fit_recomputes_bias_after_rounding_to_float32():
    X_shifted = X + 1e3
    # The optimal bias for this target is near 0.
    y = Y - Y.mean(axis=0) + X_shifted.mean(axis=0) @ spectre.fit(X, Y, 0.2).coef.T
    with warnings.catch_warnings(action="error"):
        module = ElasticLinear(model=nn.Linear(8, 2), alpha=0.2).fit(X_shifted, y)
    residual = y - X_shifted @ to_numpy(module.weight).T - to_numpy(module.bias)
    assert abs(residual.mean(axis=0)).max() < 1e-9


def test_fit_warns_on_precision_loss_in_float32_layer():
    X_with_timestamps = X.copy()
    X_with_timestamps[:, 2] = 1.7e9 + 1e3 * X[:, 2]
    with pytest.warns(UserWarning, match=r"column 2.*float64"):
        ElasticLinear(model=nn.Linear(8, 2), alpha=0.2).fit(X_with_timestamps, Y)
    with warnings.catch_warnings(action="error"):
        build_module().fit(X_with_timestamps, Y)


@pytest.mark.parametrize(
    "convert", [scipy.sparse.csr_matrix, lambda data: torch.tensor(data).to_sparse()]
)
def test_sparse_input_matches_dense_input(convert):
    data = X * (X > 1)
    module, dense_module = build_module().fit(convert(data), Y), build_module().fit(data, Y)
    assert_allclose(to_numpy(module.weight), to_numpy(dense_module.weight), atol=1e-12)
    assert module.score(convert(data), Y).item() == pytest.approx(
        dense_module.score(data, Y).item()
    )
    module.loss(convert(data), target=Y).backward()
    dense_module.loss(data, target=Y).backward()
    assert_allclose(to_numpy(module.weight.grad), to_numpy(dense_module.weight.grad), atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"loss_kwargs": {"reduce": "sum"}}])
def test_fit_cv_stores_selected_model(options):
    module = build_module(**options)
    cv = module.fit_cv(X, Y, weights=WEIGHTS, l1_ratio=[0.1, 1], rule="1se", folds=4)
    assert isinstance(cv, spectre.CrossValidation)
    assert (module.l1_ratio, module.is_trained) == (cv.l1_ratio, True)
    assert_allclose(to_numpy(module(X)), cv.best.predict(X))
    # Refitting at the selected alpha reproduces the selected coefficients.
    assert_allclose(to_numpy(module.fit(X, Y, weights=WEIGHTS).weight), cv.best.coef, atol=1e-3)


def test_fit_cv_keeps_explicit_l1_ratio():
    assert build_module(l1_ratio=1).fit_cv(X, Y).l1_ratio == 1
    assert build_module(l1_ratio=0.5).fit(X, Y).fit_cv(X, Y).l1_ratio == 0.5
    assert build_module().fit_cv(X, Y).l1_ratio == spectre.cross_validate(X, Y).l1_ratio


@pytest.mark.parametrize(
    "options", [{"per_output": True}, {"intercept": False}, {"alphas": [0]}, {"folds": 99}]
)
def test_fit_cv_with_invalid_options_leaves_module_unchanged(options):
    module = build_module()
    with pytest.raises(ValueError, match=next(iter(options))):
        module.fit_cv(X, Y, **options)
    assert (module.alpha, module.is_trained) == (0.2, False)


def test_deepcopy_and_pickle_preserve_fit():
    module = build_module().fit(X, Y)
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert clone.score(X, Y) == module.score(X, Y)


def test_model_is_indexed_by_the_dict_key_also_after_loading():
    layer = nn.Linear(8, 2)
    assert ElasticLinear(model={"head": layer}).model["head"] is layer
    module = ElasticLinear(model={"head": nn.Sequential(layer)})
    assert module.model["head"][0] is module.model[0] is layer
    assert list(module.state_dict()) == ["model.0.weight", "model.0.bias"]
    with pytest.raises(KeyError, match=r"its keys are \['head'\]"):
        module.model["tail"]
    module.save_checkpoint("keyed.ckpt")
    for restored in (ElasticLinear.load_from_checkpoint("keyed.ckpt"), copy.deepcopy(module)):
        assert restored.model["head"][0].weight is restored.weight


def test_save_checkpoint_needs_no_trainer():
    module = build_module(standardize=True, lower=np.full(8, -0.5))
    module.fit_cv(X, Y)
    module.save_checkpoint("direct.ckpt")
    loaded = ElasticLinear.load_from_checkpoint("direct.ckpt", weights_only=True)
    assert (loaded.alpha, loaded.gap, loaded.is_trained) == (module.alpha, module.gap, True)
    assert loaded.gap is not None
    assert loaded.loss(X[:5], target=Y[:5]) == module.loss(X[:5], target=Y[:5])


def test_hparams_reflect_values_selected_by_fit_cv():
    module = build_module()
    module.fit_cv(X, Y)
    for hparams in (module.hparams, module.hparams_initial):
        assert (hparams.alpha, hparams.l1_ratio) == (module.alpha, module.l1_ratio)
