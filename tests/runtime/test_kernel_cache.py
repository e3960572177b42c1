"""The disk cache, tested with a package of one small kernel."""

import importlib
import shutil
import sys

import numba
import pytest
from numba.core import event

SOURCES = {
    "__init__": "",
    "constants": """
from typing import NamedTuple
import numpy as np

SCALE = 2.0
OFFSET = 10.0
TABLE = np.array([100.0])

class Pair(NamedTuple):
    first: float
    second: float
""",
    "callee": """
from spectre.runtime.jit import inner_kernel
from kernel_package import constants

@inner_kernel
def add_offset(value):
    return value + constants.OFFSET + constants.TABLE[0] + 1000.0
""",
    "caller": """
from spectre.runtime.jit import kernel
from kernel_package import callee
from kernel_package.constants import SCALE

@kernel
def transform(pair):
    return callee.add_offset(SCALE * pair.first)
""",
    "unrelated": "TITLE = 'old'\n",
}
EXPECTED = 1112.0


class KernelPackage:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        for name, source in SOURCES.items():
            (directory / f"{name}.py").write_text(source, newline="\n")

    def replace_text(self, module_name, old, new):
        path = self.directory / f"{module_name}.py"
        assert old.encode() in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))

    def unload_modules(self):
        for name in [name for name in sys.modules if name.startswith("kernel_package")]:
            del sys.modules[name]

    def run_kernel(self):
        """Import the package again, and return the kernel's result and whether it was compiled."""
        self.unload_modules()
        modules = {name: importlib.import_module(f"kernel_package.{name}") for name in SOURCES}
        with event.install_recorder("numba:compile") as recorder:
            result = modules["caller"].transform(modules["constants"].Pair(1.0, 3.0))
        return result, bool(recorder.buffer)

    def list_cache_files(self):
        return sorted(self.directory.glob("__pycache__/*"))


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    package = KernelPackage(tmp_path / "kernel_package")
    yield package
    package.unload_modules()


def test_second_import_loads_the_cached_kernel(package):
    """Fails if numba changes the private interface that the cache implements."""
    assert package.run_kernel() == (EXPECTED, True)
    assert package.run_kernel() == (EXPECTED, False)


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("module_name", "old", "new", "difference"),
    [
        ("constants", "SCALE = 2.0", "SCALE = 3.0", 1),
        ("constants", "OFFSET = 10.0", "OFFSET = 20.0", 10),
        ("constants", "[100.0]", "[200.0]", 100),
        ("constants", "first: float\n    second", "second: float\n    first", 4),
        ("callee", "1000.0", "2000.0", 1000),
    ],
)
def test_edited_dependency_recompiles(package, line_ending, module_name, old, new, difference):
    package.replace_text(module_name, "\n", line_ending)
    package.run_kernel()
    package.replace_text(module_name, *(text.replace("\n", line_ending) for text in (old, new)))
    assert package.run_kernel() == (EXPECTED + difference, True)
    assert len(package.list_cache_files()) == 1


def test_unrelated_edits_keep_the_cache(package):
    package.run_kernel()
    package.replace_text("unrelated", "old", "new")
    package.replace_text("caller", "@kernel", "# A comment.\n@kernel")
    package.replace_text("caller", "\n", "\r\n")
    assert package.run_kernel() == (EXPECTED, False)


def test_moved_callee_recompiles(package):
    package.run_kernel()
    shutil.copy(package.directory / "callee.py", package.directory / "moved.py")
    package.replace_text("caller", "import callee", "import moved as callee")
    assert package.run_kernel() == (EXPECTED, True)


@pytest.mark.parametrize(
    "corrupt",
    [lambda _: b"", lambda data: data[:-100], lambda data: data[:500] + bytes(50) + data[550:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_corrupt_cache_file_is_replaced(package, corrupt):
    package.run_kernel()
    for path in package.list_cache_files():
        path.write_bytes(corrupt(path.read_bytes()))
    assert package.run_kernel() == (EXPECTED, True)
    assert package.run_kernel() == (EXPECTED, False)


def test_full_disk_neither_raises_nor_leaves_stale_code(package):
    resource = pytest.importorskip("resource")
    package.run_kernel()
    package.replace_text("caller", "pair.first", "pair.second")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, original_limits[1]))
    try:
        result = package.run_kernel()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert result == (EXPECTED + 4, True)
    assert len(package.list_cache_files()) == 1
    assert package.run_kernel() == (EXPECTED + 4, True)


def test_cache_directory_setting_is_respected(package, tmp_path, monkeypatch):
    cache_directory = tmp_path / "cache"
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(cache_directory))
    package.run_kernel()
    assert not package.list_cache_files()
    assert package.run_kernel() == (EXPECTED, False)
    shutil.rmtree(cache_directory)
    assert package.run_kernel() == (EXPECTED, True)
