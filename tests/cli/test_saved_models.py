"""Stored models of every format. The fixtures are never regenerated."""

import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import spectre

DIRECTORY = Path(__file__).parent
FORMAT_1_TABLE = pd.DataFrame(
    {
        "day": ["2020-01-01", "2020-01-04", "2020-01-30"],
        "code": ["1.0", "2.0", "1"],
        "town": ["'Ayr'", "'Oslo'", "'Ayr'"],
        "t": [4, 7, 1],
        "T": [2, 5, 10],
        "wait": pd.to_timedelta([1, 5, 2], "s").astype("timedelta64[ms]"),
    },
    index=[5, 9, 2],
)
FORMAT_2_TABLE = """\
Export;;;;;
id;a;code;day;wait;y
k1;1.250,5;1,0;13/01/2020;06:00:00;0
k2;-999;2;02/01/2020;1 day;0
"""


def read_header(file):
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("header.json"))


def test_predict_with_format_1_model_matches_recorded_values(run_predict):
    """Version 0.2.0 wrote the model, and made these predictions."""
    expected = pytest.approx([-1.585447788, 1.184165222, 1.110142703])
    FORMAT_1_TABLE.assign(town=["Ayr", "Oslo", "Ayr"]).to_parquet("new.parquet")
    frame = FORMAT_1_TABLE.assign(wait=[1000, 5000, 2000])
    frame.to_csv("new.csv", index_label="__index_level_0__")
    spectre.load(DIRECTORY / "format-1-columns.model").save("saved-again")
    for model in (DIRECTORY / "format-1-columns.model", "saved-again"):
        assert run_predict("new.parquet", model=model) == expected
        assert run_predict("new.csv", model=model) == expected


def test_predict_with_format_2_model_matches_its_formula(run_predict):
    """The model is y = 1 + 2 a + 10 [code = 2] + 3 (days since 2020) + 4 wait; a has mean 5.5."""
    Path("new.csv").write_text(FORMAT_2_TABLE, encoding="utf-16")
    predictions = run_predict("new.csv", model=DIRECTORY / "format-2.model")
    assert predictions == pytest.approx([1 + 2501 + 36 + 1, 1 + 11 + 10 + 3 + 4])


def test_header_has_the_keys_of_format_2(run_fit):
    Path("t.csv").write_text(FORMAT_2_TABLE, encoding="utf-16")
    flags = "--encoding utf-16 --skip 1 --decimal , --thousands . --missing -999"
    run_fit(f"t.csv {flags} --separator ; --categorical code")
    header, expected = read_header("m"), read_header(DIRECTORY / "format-2.model")
    assert header.keys() == expected.keys()
    for encoding in (header["encoding"], expected["encoding"]):
        encoding["features"] = [
            feature | dict.fromkeys(feature.keys() & {"mean", "levels"})
            for feature in encoding["features"]
        ]
    assert header["encoding"] == expected["encoding"] | {"offset_column": None}
