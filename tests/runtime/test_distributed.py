"""Fits in a two-rank gloo group on loopback, compared with single-process fits."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

import spectre
from tests.oracle import make_regression


@pytest.fixture(scope="module")
def rank_outputs(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("distributed")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    log_paths, processes = [output_directory / f"{rank}.log" for rank in range(2)], []
    for rank, log_path in enumerate(log_paths):
        command = [
            sys.executable,
            "-m",
            "tests.runtime.distributed_program",
            str(rank),
            port,
            output_directory,
        ]
        with log_path.open("w") as log_file:
            processes.append(
                subprocess.Popen(
                    command, cwd=Path(__file__).parents[2], stdout=log_file, stderr=log_file
                )
            )
    try:
        for process in processes:
            process.wait(600)
    finally:
        for process in processes:
            process.kill()
    return [log_path.read_text() for log_path in log_paths]


@pytest.mark.parametrize(
    "scenario",
    [
        "arrays",
        "families",
        "feature_groups",
        "device",
        "streams",
        "invalid_input",
        "training",
        "final_step",
    ],
)
def test_scenario_passes_on_both_ranks(rank_outputs, scenario):
    assert all(f"passed {scenario}" in output for output in rank_outputs), "\n".join(rank_outputs)


def test_fit_raises_when_another_rank_exits(rank_outputs):
    assert "passed rank_exit" in rank_outputs[0], rank_outputs[0]


def test_fit_rejects_group_that_is_not_a_process_group():
    with pytest.raises(TypeError, match="process group"):
        spectre.fit(*make_regression(), group=2)
