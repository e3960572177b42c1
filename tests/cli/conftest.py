import csv
import io
import json

import pytest

from spectre.cli.main import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsys):
    """Run a command, and return its standard output."""

    def run_cli(command, *extra_arguments):
        main([*command.split(), *map(str, extra_arguments)])
        return capsys.readouterr().out

    return run_cli


@pytest.fixture
def run_failing_cli(capsys):
    """Run a command that must exit with status 1, and return its notes and errors."""

    def run_failing_cli(command):
        with pytest.raises(SystemExit) as exit_info:
            main(command.split())
        captured = capsys.readouterr()
        assert (exit_info.value.code, captured.out) == (1, "")
        assert captured.err.splitlines()[-1].startswith("spectre: error: ")
        return captured.err

    return run_failing_cli


@pytest.fixture
def run_fit(run_cli):
    """Fit `y` by least squares, save the model as `m`, and return the report."""

    def run_fit(arguments, *extra_arguments):
        return json.loads(
            run_cli(f"fit --target y --alpha 0 --json --out m {arguments}", *extra_arguments)
        )

    return run_fit


@pytest.fixture
def run_predict(run_cli):
    """Run `spectre predict`, and return the predictions."""

    def run_predict(arguments, *extra_arguments, model="m"):
        text = run_cli("predict", model, *arguments.split(), *extra_arguments)
        return [float(row["prediction"]) for row in csv.DictReader(io.StringIO(text))]

    return run_predict
