import pytest
import torch


@pytest.fixture(autouse=True)
def _isolate_directory_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
