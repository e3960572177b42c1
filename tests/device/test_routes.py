"""Each way of passing data reaches the device solver, and gives the host's result."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import DataLoader, TensorDataset

import spectre
from spectre.data.hashing import compute_row_hashes
from spectre.matrix.device_storage import SparseStorage, TensorBlock
from spectre.parametric import ElasticGLM, ElasticLinear
from spectre.runtime import devices
from spectre.solver.device.batch import BatchSolver
from tests.device.fixtures import DeviceAudit
from tests.groups.oracle import assert_optimal, make_problem
from tests.parametric.factories import build_trainer
from tests.recording import record_calls

FAMILIES = ["gaussian", "binomial", "multinomial", "poisson"]


def split_batches(X, y, convert=np.asarray):
    return [(convert(X[i : i + 16]), y[i : i + 16]) for i in range(0, len(X), 16)]


def limit_device_memory(monkeypatch, byte_count):
    monkeypatch.setattr(devices, "get_free_bytes", lambda _: byte_count)
    monkeypatch.setattr("spectre.data.stream_loading._MIN_CHUNK_SIZE", 300)


@pytest.mark.parametrize("free_bytes", [np.inf, 6000, 0])
@pytest.mark.parametrize("family", FAMILIES)
def test_batches_are_solved_on_the_device_whether_or_not_they_fit(
    family, free_bytes, device, to_device, host_solves, monkeypatch
):
    X, y, _ = make_problem(family)
    limit_device_memory(monkeypatch, free_bytes)
    options = {"alphas": [0.2, 0.1], "family": family, "folds": 3, "tol": 1e-10}
    expected, count = spectre.cross_validate(split_batches(X, y), **options), host_solves()
    for batches, name in ((split_batches(X, y), device), (split_batches(X, y, to_device), None)):
        cv = spectre.cross_validate(iter(batches), device=name, **options)
        assert_allclose(cv.mean_error.tolist(), expected.mean_error, rtol=1e-5)
        assert_allclose(cv.path.coef.tolist(), expected.path.coef, atol=1e-5)
    assert host_solves() == count


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_loader_may_reuse_its_buffers(family, device, to_device, monkeypatch):
    X, y, _ = make_problem(family, 96)

    def generate_batches(convert):
        buffers = convert(X[:16].copy()), convert(y[:16].astype(float))
        for batch in split_batches(X, y.astype(float)):
            for buffer, values in zip(buffers, batch, strict=True):
                buffer[:] = convert(values)
            yield buffers

    for free_bytes in (np.inf, 6000, 0):
        limit_device_memory(monkeypatch, free_bytes)
        for convert in (np.asarray, to_device):
            fit = spectre.fit(generate_batches(convert), alpha=0.1, family=family, device=device)
            assert_allclose(
                fit.coef.tolist(), spectre.fit(X, y, 0.1, family=family).coef, atol=1e-9
            )


@pytest.mark.parametrize("shape", [(900, 12), (40, 700)])
@pytest.mark.parametrize("family", ["gaussian", "multinomial", "cox"])
def test_array_that_does_not_fit_is_streamed(family, shape, device, host_solves, monkeypatch):
    X, y, _ = make_problem(family, *shape)
    limit_device_memory(monkeypatch, 0)
    uploads = record_calls(monkeypatch, devices.Uploader, "upload_array")
    with DeviceAudit():
        path = spectre.fit_path(X, y, [0.3, 0.2], family=family, device=device)
    assert not host_solves()
    assert (
        sum(values.size for _, values in uploads)
        > 5 * X.size
        > 5 * max(values.size for _, values in uploads)
    )
    assert_optimal(path[1], X, y, 1e-2, family=family)


def test_wide_stream_that_does_not_fit_is_optimal(device, monkeypatch):
    X, y, _ = make_problem("gaussian", 48, 4000)
    limit_device_memory(monkeypatch, 0)
    monkeypatch.setattr("spectre.data.stream_loading.OUT_OF_CORE_CHUNK_SIZE", 100_000)
    monkeypatch.setattr("spectre.data.stream_loading.fits_in_memory", lambda _: False)
    assert_optimal(spectre.fit(split_batches(X, y), alpha=0.3, device=device), X, y, 1e-8)


def test_moments_are_solved_on_the_device(device, to_device, host_solves):
    X, y, _ = make_problem("gaussian")
    expected, count = spectre.fit(X, y, 0.1).coef, host_solves()
    for convert in (np.asarray, to_device):
        fit = spectre.fit(spectre.Moments().update(convert(X), y), alpha=0.1, device=device)
        assert host_solves() == count
        assert_allclose(fit.coef.tolist(), expected, atol=1e-10)


@pytest.mark.filterwarnings("ignore:Sparse .* (beta|invariant)")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_sparse_tensor_stays_sparse(family, layout, to_device, host_solves, monkeypatch):
    X, y, _ = make_problem(family, 90, 40)
    X *= np.abs(X) > 1
    storages = record_calls(monkeypatch, SparseStorage, "__init__")
    dense_blocks = record_calls(monkeypatch, TensorBlock, "__init__")
    tensor = to_device(X).to_sparse(layout=layout)
    fit = spectre.fit(tensor, y, 0.05, family=family)
    assert (host_solves(), dense_blocks) == (0, [])
    assert storages[0][0].entry_count < 1.1 * np.count_nonzero(X)
    assert fit.coef.device == tensor.device
    assert_allclose(fit.coef.cpu(), spectre.fit(X, y, 0.05, family=family).coef, atol=1e-9)


def build_module(family, device):
    layer = torch.nn.Linear(12, 3 if family == "multinomial" else 1)
    if family == "gaussian":
        return ElasticLinear(model=layer, alpha=0.1, device=device)
    return ElasticGLM(model=layer, family=family, alpha=0.1, device=device)


@pytest.mark.parametrize("family", FAMILIES)
def test_module_solves_on_its_device_from_host_data(family, device, host_solves, monkeypatch):
    X, y, _ = make_problem(family)
    X = X.astype(np.float32)
    expected = spectre.fit(X, y, 0.1, family=family).coef
    dtype = torch.int64 if family == "multinomial" else torch.float64
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y, dtype=dtype)), 32)
    batches, count = record_calls(monkeypatch, BatchSolver, "solve_batch"), host_solves()

    def train_module(module):
        build_trainer(accelerator=device, enable_checkpointing=False).fit(module, loader)

    for fit_module in (
        lambda module: module.fit(X, y),
        lambda module: module.fit(loader),
        lambda module: module.fit_cv(loader, alphas=[0.1], l1_ratio=0.5, folds=3),
        train_module,
    ):
        batches.clear()
        fit_module(module := build_module(family, device))
        assert {coef.device.type for *_, coef in batches} == {device}
        assert_allclose(module.weight.detach().cpu().squeeze(0), expected, atol=1e-5)
    assert host_solves() == count


@pytest.mark.parametrize("family", ["gaussian", "multinomial"])
def test_autocast_changes_nothing_and_is_left_enabled(family, device, to_device):
    X, y, _ = make_problem(family)
    X = to_device(X, torch.float32)
    expected = spectre.cross_validate(X, y, 4, family=family)
    with torch.autocast(device, torch.bfloat16):
        cv = spectre.cross_validate(X, y, 4, family=family)
        assert torch.is_autocast_enabled(device)
    assert_allclose(cv.path.coef.cpu(), expected.path.coef.cpu(), atol=1e-7)
    assert_allclose(cv.mean_error.cpu(), expected.mean_error.cpu(), rtol=1e-6)


def test_row_hashes_do_not_depend_on_the_device(to_device):
    X, y, _ = make_problem("gaussian")
    X[::3] = -0.0
    spectre.fit(to_device(X), y)
    for dtype in (torch.float64, torch.float32, torch.int16):
        tensor = to_device(X, dtype)
        expected = compute_row_hashes(tensor.cpu().numpy(), y[:, None], 3)
        assert_array_equal(compute_row_hashes(tensor, y[:, None], 3), expected)


def test_full_device_raises_an_error_with_the_remedies(device, monkeypatch):
    def exhaust_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has")

    monkeypatch.setattr(BatchSolver, "solve_batch", exhaust_memory)
    X, y, _ = make_problem("gaussian")
    for function in (spectre.fit, spectre.cross_validate):
        with pytest.raises(MemoryError, match=r'device="cpu".*allocate 2 GiB\.$'):
            function(X, y, device=device)


def test_small_problem_is_solved_on_the_host(host_solves, monkeypatch):
    monkeypatch.setattr("spectre.inputs.tensors.FLOAT64_DEVICE_TYPES", {"cpu"})
    X, y, _ = make_problem("binomial")
    with DeviceAudit() as audit:
        spectre.fit(X, y, 0.1, family="binomial", device="cpu")
    assert (host_solves(), audit.read_counts.total()) == (1, 0)


@pytest.mark.parametrize("name", ["gpu", "cuda:x", 0, "mps", "cuda:99"])
def test_unknown_or_missing_device_is_rejected(name):
    with pytest.raises(ValueError, match=r"^device (must be|is .cuda:99., but torch finds)"):
        spectre.fit(*make_problem("gaussian")[:2], device=name)


def test_uploader_waits_for_the_device_before_it_stages_more_blocks(monkeypatch):
    """CUDA is mocked."""
    current, side, staged = MagicMock(), MagicMock(), MagicMock()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: side)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())
    uploader = devices.Uploader("cuda:0")
    for _ in range(5):
        uploader._copy_on_side_stream(staged).record_stream.assert_called_with(current)
    staged.to.assert_called_with(torch.device("cuda:0"), non_blocking=True)
    current.wait_stream.assert_called_with(side)
    assert current.record_event.return_value.synchronize.call_count == 3
