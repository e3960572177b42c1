import dataclasses
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import spectre
from tests.oracle import make_regression

X, Y = make_regression(output_count=2)
FORMAT_1_FILE = Path(__file__).with_name("format-1.fit")


def assert_fits_equal(actual, expected):
    for name, value in vars(actual).items():
        if name == "_feature_std":  # Only the selected features' values are stored.
            assert actual.to_frame().equals(expected.to_frame())
            continue
        assert type(value) is type(vars(expected)[name]), name
        if dataclasses.is_dataclass(value):
            assert_fits_equal(value, vars(expected)[name])
        else:
            assert np.array_equal(value, vars(expected)[name]), name


@pytest.mark.parametrize(
    "make_fit",
    [
        lambda: spectre.fit(X, Y[:, 0], 0.3),
        lambda: spectre.fit(X, Y[:, :1], 1e9),
        lambda: spectre.fit(pd.DataFrame(X).add_prefix("größe "), Y, 0.3, relax=0.5),
        lambda: spectre.fit(torch.tensor(X).float(), Y, 0),
        lambda: spectre.cross_validate(X, Y, per_output=True).best,
        lambda: spectre.cross_validate(torch.tensor(X).float(), Y, per_output=True).best,
    ],
)
def test_save_and_load_preserve_every_field(make_fit, tmp_path):
    fit = make_fit()
    fit.save(tmp_path / "model")
    assert_fits_equal(fit, spectre.load(str(tmp_path / "model")))
    assert [file.name for file in tmp_path.iterdir()] == ["model"]


def test_load_reads_format_1():
    loaded, fit = spectre.load(FORMAT_1_FILE), spectre.fit(X, Y, 0.3, relax=0.5)
    assert_allclose(loaded.predict(pd.DataFrame(X).add_prefix("x").iloc[:, ::-1]), fit.predict(X))
    assert (loaded.alpha, loaded.relax, loaded.converged) == (0.3, 0.5, True)
    assert loaded.objective == pytest.approx(fit.objective)


def test_load_of_corrupted_file_raises_or_returns_the_original_fit(tmp_path):
    original, fit = FORMAT_1_FILE.read_bytes(), spectre.load(FORMAT_1_FILE)
    file, rejected_count = tmp_path / "model", 0
    for index in range(len(original)):
        corrupted = bytearray(original)
        corrupted[index] ^= 1 << (index % 8)
        for content in (original[:index], corrupted):
            file.write_bytes(content)
            try:
                assert_fits_equal(spectre.load(file), fit)
            except ValueError as error:
                rejected_count += "damaged" in str(error)
    assert rejected_count > 1.5 * len(original)


def write_with_header(file, **changes):
    with zipfile.ZipFile(FORMAT_1_FILE) as source, zipfile.ZipFile(file, "w") as destination:
        for name in source.namelist():
            content = source.read(name)
            destination.writestr(
                name, json.dumps(json.loads(content) | changes) if "json" in name else content
            )
    return file


def test_load_rejects_a_newer_format(tmp_path):
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        spectre.load(write_with_header(tmp_path / "model", spectre_fit=3))


def test_load_rejects_inconsistent_shapes(tmp_path):
    with pytest.raises(ValueError, match="damaged"):
        spectre.load(write_with_header(tmp_path / "model", n_columns=9))


def test_load_falls_back_to_cpu_for_an_unavailable_device(tmp_path):
    file = write_with_header(tmp_path / "model", results={"device": "cuda:99", "double": True})
    assert spectre.load(file).coef.device.type == "cpu"


def test_failed_save_leaves_the_existing_file_unchanged(tmp_path, monkeypatch):
    file = tmp_path / "model"
    file.write_text("old")
    fit = spectre.fit(X, Y)
    monkeypatch.setattr(np, "save", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit.save(file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_load_reads_format_2():
    loaded = spectre.load(FORMAT_1_FILE.with_name("format-2.fit"))
    expected = spectre.fit(X, Y, 0.3, relax=0.5).predict(X)
    assert_allclose(loaded.predict(pd.DataFrame(X).add_prefix("x").iloc[:, ::-1]), expected)
    assert (loaded.alpha, loaded.relax, loaded.converged) == (0.3, 0.5, True)


def test_load_ignores_an_unknown_key_unless_it_is_required(tmp_path):
    header = {"spectre_fit": 2, "later_key": 1}
    file = write_with_header(tmp_path / "model", **header, requires=[])
    assert_fits_equal(spectre.load(file), spectre.load(FORMAT_1_FILE))
    with pytest.raises(ValueError, match=r"requires 'later_key'.*Upgrade"):
        spectre.load(write_with_header(tmp_path / "model", **header, requires=["later_key"]))
