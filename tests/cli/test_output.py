import os
import sys
from pathlib import Path

import pytest

from spectre.cli.main import main

FIT_COMMAND = "fit t.csv --target y --alpha 0 --out m --plot p.png"
requires_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture(autouse=True)
def write_files(working_directory):
    Path("t.csv").write_text("a,y\n4,9\n7,15\n2,5\n")
    Path("m").write_text("old")
    Path("p.png").write_text("old")


def assert_fails_and_changes_nothing(command):
    expected = {file: file.read_bytes() for file in Path().iterdir()}
    with pytest.raises(SystemExit, match="1"):
        main(command.split())
    assert {file: file.read_bytes() for file in Path().iterdir()} == expected


@requires_full_device
def test_full_stdout_replaces_no_file(monkeypatch):
    with open("/dev/full", "w") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        assert_fails_and_changes_nothing(FIT_COMMAND)


def test_closed_stdout_replaces_no_file(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert_fails_and_changes_nothing(FIT_COMMAND)


@pytest.mark.parametrize("failing_call", [1, 2])
def test_failed_sync_of_either_file_replaces_neither(monkeypatch, failing_call):
    calls = []

    def sync_file(descriptor):
        calls.append(descriptor)
        if len(calls) == failing_call:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", sync_file)
    assert_fails_and_changes_nothing(FIT_COMMAND)


@pytest.mark.skipif(os.name != "posix", reason="needs EPIPE")
def test_broken_pipe_on_stdout_still_writes_files(monkeypatch):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        main(FIT_COMMAND.split())
    assert Path("m").read_bytes().startswith(b"PK")
