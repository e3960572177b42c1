"""The wheel, the imports, the console script, and the examples in the documentation."""

import doctest
import importlib
import os
import pkgutil
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import spectre
from tests.oracle import require_data_file

REPOSITORY_ROOT = Path(__file__).parents[1]
DOC_PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    "page", [page for page in DOC_PAGES if extract_code_blocks(page)], ids=lambda page: page.name
)
def test_documentation_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in set(re.findall(r"ames\.csv|\w+\.npz", "".join(extract_code_blocks(page)))):
        Path(name).symlink_to(require_data_file(name))
    exec("\n".join(extract_code_blocks(page)), {"__name__": "__main__"})


def test_doctests_pass():
    module_names = [module.name for module in pkgutil.walk_packages(spectre.__path__, "spectre.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in module_names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_diabetes_example_prints_features_and_score(capsys):
    runpy.run_path(str(REPOSITORY_ROOT / "examples" / "diabetes.py"))
    stdout = capsys.readouterr().out
    assert "bmi" in stdout
    assert float(re.search(r"R²: +(\S+)", stdout)[1]) > 0.35


@pytest.mark.parametrize("name", ["probe", "tune_factors", "sparse_head"])
def test_example_script_runs(name):
    runpy.run_path(str(REPOSITORY_ROOT / "examples" / f"{name}.py"), run_name="__main__")


def test_console_script_prints_help():
    command = Path(sys.executable).with_name("spectre")
    assert "spectre fit houses.csv" in subprocess.check_output([command, "--help"], text=True)


def test_fit_on_arrays_does_not_import_unused_libraries():
    result = run_python(
        "import sys, spectre; spectre.fit([[1.0], [2.0]], [1, 3]).predict([[0.0]]);"
        "print(sorted({'torch', 'sklearn', 'lightning', 'narwhals', 'tqdm'} & sys.modules.keys()))"
    )
    assert result.stdout == "[]\n", result.stderr


def test_wheel_runs_readme_example_without_writable_cache(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-nwo", tmp_path, REPOSITORY_ROOT], check=True)
    site_directory = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory)
    assert (site_directory / "spectre" / "py.typed").exists()
    # A regular file named __pycache__ prevents even root from creating a cache directory.
    for directory in [*site_directory.glob("spectre/**/"), tmp_path]:
        (directory / "__pycache__").touch()
    unwritable_path = str(tmp_path / "__pycache__")
    environment = os.environ | {
        "PYTHONPATH": str(site_directory),
        "HOME": unwritable_path,
        "XDG_CACHE_HOME": unwritable_path,
    }
    code = extract_code_blocks(DOC_PAGES[0])[0] + "import spectre; print(spectre.__file__)"
    result = run_python(code, env=environment, cwd=tmp_path)
    assert str(site_directory) in result.stdout, result.stderr
    assert result.stderr.count("spectre: compiling") == 1
