"""The device on which `Communicator` runs collectives, in a process group of one rank."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import distributed

import spectre
from spectre.runtime.distributed import Communicator, select_collective_device
from tests.device.fixtures import force_device
from tests.oracle import make_regression


@pytest.fixture
def create_group(monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo0" if sys.platform == "darwin" else "lo")

    def initialize_group(backend):
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        return distributed.group.WORLD

    yield initialize_group
    if distributed.is_initialized():
        distributed.destroy_process_group()


def run_collectives_on_worker_thread(group):
    """Return the results of a broadcast and all-reduce, and of an object all-gather."""
    communicator = Communicator(group)

    def run_collectives():
        # `gather` skips its collective in a group of one rank.
        return communicator.request_sum(3, shape=(3,)), communicator._gather_objects("value")

    with ThreadPoolExecutor(1) as executor:
        return communicator.run_on_leader(
            lambda: executor.submit(run_collectives).result(), lambda size: np.arange(size) / 2
        )


@pytest.mark.parametrize(
    ("backend_config", "bound_device", "expected"),
    [
        ("cpu:gloo", None, "cpu"),
        ("cpu:gloo,cuda:gloo", None, "cpu"),
        ("cuda:nccl,cpu:gloo", None, "cpu"),
        ("cuda:nccl", None, "cuda:3"),
        ("cuda:nccl", torch.device("cuda:1"), "cuda:1"),
    ],
)
def test_select_collective_device_prefers_cpu_then_bound_device(
    monkeypatch, backend_config, bound_device, expected
):
    monkeypatch.setattr(distributed, "get_backend_config", lambda _: backend_config)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    group = SimpleNamespace(bound_device_id=bound_device)
    assert select_collective_device(group) == torch.device(expected)


def test_worker_threads_run_collectives_on_the_callers_device(create_group, monkeypatch):
    """CUDA is mocked: a per-thread current device, and a gloo group that reports NCCL."""
    group, state = create_group("gloo"), threading.local()
    collective_devices, tensor_devices = [], []
    state.index = 3

    def get_current_device():
        return getattr(state, "index", 0)

    @contextmanager
    def select_device(device):
        previous_index, state.index = get_current_device(), device.index
        yield
        state.index = previous_index

    monkeypatch.setattr(distributed, "get_backend_config", lambda _: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "current_device", get_current_device)
    monkeypatch.setattr(torch.cuda, "device", select_device)
    monkeypatch.setattr(
        torch.Tensor, "to", lambda self, device: tensor_devices.append(device) or self
    )
    for name in ("all_reduce", "all_gather_object", "broadcast_object_list"):
        monkeypatch.setattr(
            distributed, name, lambda *_, **__: collective_devices.append(get_current_device())
        )
    run_collectives_on_worker_thread(group)
    assert collective_devices == [3, 3, 3, 3]
    assert tensor_devices == [torch.device("cuda:3")]


@pytest.mark.parametrize(
    "backend",
    [
        "gloo",
        pytest.param("nccl", marks=pytest.mark.gpu),
        pytest.param(None, marks=pytest.mark.gpu),
    ],
)
def test_collectives_with_one_rank_return_the_local_values(create_group, backend, monkeypatch):
    if backend != "gloo" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    group = create_group(backend)
    total, objects = run_collectives_on_worker_thread(group)
    assert_array_equal(total, [0, 0.5, 1])
    assert objects == ["value"]
    X, y = make_regression()
    expected, device = spectre.fit(X, y, 0.1).coef, "cpu" if backend == "gloo" else "cuda"
    assert_allclose(spectre.fit(X, y, 0.1, group=group).coef, expected, atol=1e-9)
    force_device(monkeypatch, device)
    assert_allclose(spectre.fit(X, y, 0.1, group=group, device=device).coef, expected, atol=1e-9)
