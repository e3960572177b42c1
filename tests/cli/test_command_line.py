import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import spectre
from tests.oracle import require_data_file


def make_houses():
    rng = np.random.default_rng(0)
    area, town = rng.uniform(500, 3000, 80).round(1), rng.choice(["Ayr", "Köln", "None"], 80)
    garden, rooms = rng.random(80) < 0.5, rng.integers(1, 6, 80) * 1.0
    price = (
        area / 10 + 50 * (town == "Ayr") + 30 * garden + 9 * rooms + rng.normal(0, 9, 80)
    ).round(2)
    columns = {"area": area, "town": town, "garden": garden, "rooms": rooms, "price": price}
    frame = pd.DataFrame({"id": [f"{7 * row:04}" for row in range(80)]} | columns)
    frame.loc[[3, 9], "rooms"] = frame.loc[5, "price"] = frame.loc[11, "town"] = np.nan
    return frame


HOUSES = make_houses()
HOUSES_CSV = HOUSES.to_csv(index=False, lineterminator="\n")
FIT_COMMAND = "fit t.csv --target price --json"


@pytest.fixture(autouse=True)
def write_houses(working_directory):
    Path("t.csv").write_text(HOUSES_CSV, encoding="utf-8")


def encode_features(frame):
    numbers, text = frame.select_dtypes("number"), frame.select_dtypes(exclude="number")
    text = text.astype(object).replace({True: "true", False: "false"}).fillna("(missing)")
    return numbers.fillna(numbers.mean()).join(pd.get_dummies(text, prefix_sep="="))


def assert_report_matches_fit(report, fit):
    coef = [report["coef"].get(name, 0.0) for name in fit.feature_names]
    assert_allclose(coef, fit.coef, rtol=1e-3, atol=1e-4 * abs(fit.coef).max())
    assert report["features"] == len(coef)
    assert (report["alpha"], report["l1_ratio"]) == pytest.approx((fit.alpha, fit.l1_ratio))
    assert report["objective"] == pytest.approx(fit.objective, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "target", "identifiers"),
    [
        ("ames", "SalePrice", ["Order", "PID"]),
        ("hitters", "Salary", ["rownames"]),
        ("prostate", "lpsa", ["id"]),
    ],
)
def test_fit_matches_cross_validate_on_real_tables(run_cli, name, target, identifiers):
    file = require_data_file(f"{name}.csv")
    report = json.loads(run_cli(f"fit --target {target} --json --out m", file))
    frame = pd.read_csv(file, keep_default_na=False, na_values=["NA", ""]).dropna(subset=target)
    X = encode_features(frame.drop(columns=[target, *identifiers]))
    fit = spectre.cross_validate(X, frame[target], standardize=True).best
    assert_report_matches_fit(report, fit)
    assert (report["identifiers"], report["rows"]) == (identifiers, len(frame))
    predictions = pd.read_csv(io.StringIO(run_cli("predict m", file))).iloc[frame.index, -1]
    assert_allclose(predictions, fit.predict(X), atol=1e-3 * frame[target].std())


def test_fit_passes_flags_to_the_library(run_cli):
    frame = HOUSES.dropna(subset="price")
    X, y = encode_features(frame[["area", "town"]]), frame.price
    report = json.loads(
        run_cli(f"{FIT_COMMAND} --exclude garden rooms --rule 1se --folds 4 --seed 2 --l1-ratio 1")
    )
    options = {"rule": "1se", "folds": 4, "seed": 2, "l1_ratio": 1, "standardize": True}
    assert_report_matches_fit(report, spectre.cross_validate(X, y, **options).best)
    report = json.loads(run_cli(f"{FIT_COMMAND} --exclude rooms --exclude garden --alpha 2"))
    l1_ratio = y.std(ddof=0) / (1 + y.std(ddof=0))
    assert_report_matches_fit(report, spectre.fit(X, y, 2, l1_ratio=l1_ratio, standardize=True))
    report = json.loads(run_cli(f"{FIT_COMMAND} --alpha 0.1 --categorical rooms --keep id"))
    assert {"id", "rooms=1.0"} <= report["coef"].keys()


def test_fit_with_integer_weights_matches_repeated_rows(run_cli):
    HOUSES.assign(w=np.arange(80) % 3).to_csv("w.csv", index=False)
    HOUSES.loc[HOUSES.index.repeat(np.arange(80) % 3)].to_csv("t.csv", index=False)
    weighted = json.loads(run_cli("fit w.csv --target price --json --alpha 1 --weights w"))
    assert weighted["coef"] == pytest.approx(
        json.loads(run_cli(f"{FIT_COMMAND} --alpha 1 --exclude id"))["coef"]
    )


def test_fit_prints_the_report_and_writes_the_plot(run_cli):
    Path("t.csv").write_text(HOUSES_CSV.replace("area", "\x1b[2Jarea"), encoding="utf-8")
    text = run_cli("fit t.csv --target price --plot p.png")
    for fragment in (
        "79 rows",
        "no target: 1",
        "3 (rooms 2, town 1)",
        "--keep): id",
        "R² 0.9",
        "certified",
    ):
        assert fragment in text
    assert "\x1b" not in text
    assert text.split("feature\n")[1].split("\n")[0].endswith("area")
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_report_shows_the_relative_gap(run_cli):
    report = json.loads(run_cli(f"{FIT_COMMAND} --alpha 1"))
    expected = f"relative duality gap {report['gap'] / report['objective']:.1e}"
    assert expected in run_cli("fit t.csv --target price --alpha 1")


@pytest.mark.parametrize("slope", [0, 0.3])
def test_report_of_a_perfect_fit_shows_no_large_gap(run_cli, slope):
    HOUSES[["area"]].assign(price=1 + slope * HOUSES.area).to_csv("t.csv", index=False)
    text = run_cli("fit t.csv --target price --alpha 0")
    assert re.search(r"gap (0\.0e\+00|at round-off level): the optimum is certified", text)


def transform_lines(transform):
    return "".join(transform(line) + "\n" for line in HOUSES_CSV.splitlines())


def format_houses(**options):
    return HOUSES.to_csv(index=False, **options)


THOUSANDS_CSV = HOUSES.assign(area=HOUSES.area.map("{:,}".format)).to_csv(index=False)
GERMAN_HOUSES = HOUSES.assign(
    area=HOUSES.area.map(lambda value: f"{value:,}".translate(str.maketrans(",.", ".,")))
)
CSV_VARIANTS = {
    "semicolons": format_houses(sep=";"),
    "tabs": format_houses(sep="\t"),
    "quoted": format_houses(quoting=csv.QUOTE_ALL),
    "crlf": HOUSES_CSV.replace("\n", "\r\n"),
    "cr": HOUSES_CSV.replace("\n", "\r"),
    "byte order mark": "\ufeff" + HOUSES_CSV,
    "empty rows": HOUSES_CSV.replace("\n0007", "\n\n,,,,,\n0007") + ",,,,,\n" * 200,
    "title": "Houses sold\n\n" + HOUSES_CSV,
    "trailing separators": transform_lines(lambda line: line + ","),
    "spaces": transform_lines(lambda line: line.replace(",", " , ")),
    "combining accents": HOUSES_CSV.replace("ö", "o\u0308", 3),
    "decimal commas": format_houses(sep=";", decimal=","),
    "thousands commas": THOUSANDS_CSV,
    "thousands points": GERMAN_HOUSES.to_csv(index=False, sep=";", decimal=","),
    "padded title": "Houses sold,,,,,\n" + HOUSES_CSV,
    "comments": "# id,area\n# Exported today\n" + HOUSES_CSV + "# End\n",
    "padded footnote": HOUSES_CSV + ",,,,,\nSource: the land registry,,,,,\n",
    "prose footnote": HOUSES_CSV + "Source: the land registry, 2024\n",
    "separators only after rows": HOUSES_CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "repeated header": HOUSES_CSV.replace("\n0070", "\n" + HOUSES_CSV.split()[0] + "\n0070"),
    "total": HOUSES_CSV + f",,Total,,,{HOUSES.price.sum():.2f}\n",
    "mean": HOUSES_CSV + f"Average,{HOUSES.area.mean():.1f},,,,{HOUSES.price.mean():.2f}\n",
    "currency": HOUSES.assign(area=HOUSES.area.map("${:,.2f}".format)).to_csv(index=False),
    "boolean case": HOUSES_CSV.replace("True", "TRUE").replace("False", "false"),
    **{word: format_houses(na_rep=word) for word in ("NA", "n/a", "#N/A", "?", "Null", " NaN ")},
}
FLAG_CASES = {
    "--encoding": (HOUSES_CSV.encode("cp1252"), "--encoding cp1252"),
    "utf-16": (HOUSES_CSV.encode("utf-16"), "--encoding utf-16"),
    "--missing=tbd": (format_houses(na_rep="tbd").encode(), "--missing tbd"),
}


@pytest.mark.parametrize("name", [*CSV_VARIANTS, "parquet"])
def test_fit_gives_the_same_coef_for_each_file_variant(run_cli, name):
    expected, file = (
        json.loads(run_cli(FIT_COMMAND)),
        "t[1].parquet" if name == "parquet" else "t[1].csv",
    )
    Path(file).write_bytes(
        HOUSES.to_parquet() if name == "parquet" else CSV_VARIANTS[name].encode()
    )
    assert json.loads(run_cli(FIT_COMMAND.replace("t.csv", file)))["coef"] == pytest.approx(
        expected["coef"]
    )


@pytest.mark.parametrize("hint", FLAG_CASES)
def test_fit_error_names_the_required_read_flag(run_cli, run_failing_cli, hint):
    expected, (content, flags) = json.loads(run_cli(FIT_COMMAND)), FLAG_CASES[hint]
    Path("t.csv").write_bytes(content)
    assert hint in run_failing_cli(FIT_COMMAND)
    assert json.loads(run_cli(f"{FIT_COMMAND} {flags}"))["coef"] == pytest.approx(expected["coef"])


@pytest.mark.parametrize(
    "format_value",
    [
        lambda value: f"${value}" if value > 2000 else f"€{value}",
        lambda value: f"{value}%" if value > 2000 else value,
        "{} m".format,
        "({})".format,
        lambda value: value if value > 2500 else "small",
        lambda value: "inf" if value > 2900 else value,
    ],
)
def test_fit_rejects_malformed_numeric_column(run_failing_cli, format_value):
    HOUSES.assign(area=HOUSES.area.map(format_value)).to_csv("t.csv", index=False)
    assert "'area'" in run_failing_cli(FIT_COMMAND)


def test_fit_requires_a_flag_for_ambiguous_thousands_points(run_cli, run_failing_cli):
    area = HOUSES.area.round().astype(int)
    HOUSES.assign(area=area).to_csv("t.csv", index=False)
    expected = json.loads(run_cli(FIT_COMMAND))["coef"]
    grouped = area.map(lambda value: f"{value:,}".replace(",", "."))
    HOUSES.assign(area=grouped).to_csv("t.csv", index=False, sep=";", decimal=",")
    assert json.loads(run_cli(f"{FIT_COMMAND} --decimal , --thousands ."))["coef"] == pytest.approx(
        expected
    )
    HOUSES.assign(area=grouped).to_csv("t.csv", index=False)
    assert "--thousands ." in run_failing_cli(FIT_COMMAND)
    assert json.loads(run_cli(f"{FIT_COMMAND} --decimal ."))["rows"] == 79


def test_fit_rejects_an_unlabelled_total_row(run_failing_cli):
    totals = f",{HOUSES.area.sum():.1f},,,,{HOUSES.price.sum():.2f}\n"
    Path("t.csv").write_text(HOUSES_CSV + totals, encoding="utf-8")
    assert "total of the others" in run_failing_cli(FIT_COMMAND)


def test_fit_names_invalid_value_after_the_first_block(run_failing_cli, monkeypatch):
    monkeypatch.setattr("spectre.cli.delimited_text._MIN_BLOCK_SIZE", 0)
    Path("t.csv").write_text("area,price\n" + "1.5,2\n" * 50_000 + "tbd,3\n")
    assert "'area' should hold numbers, but has 'tbd' in data row 50001" in run_failing_cli(
        FIT_COMMAND
    )


def test_predict_matches_columns_by_name_and_preserves_row_order(run_cli):
    run_cli(f"{FIT_COMMAND} --out m")
    Path("new.csv").write_text(
        "ROOMS,note,garden,town,area,id\n2,x,TRUE,Ayr,1000,007\n,y,false,Oslo,900,=1+1\n,,,,,\n"
    )
    fit, mean = spectre.load("m"), HOUSES.dropna(subset="price").rooms.mean()
    rows = [
        {"area": 1000, "rooms": 2, "garden=true": 1, "town=Ayr": 1},
        {"area": 900, "rooms": mean, "garden=false": 1},
    ]
    expected = fit.predict(pd.DataFrame(rows, columns=fit.feature_names).fillna(0).to_numpy())
    assert run_cli("predict m new.csv --out p.csv") == ""
    header, *output_rows = csv.reader(Path("p.csv").read_text().splitlines())
    assert (header, [row[0] for row in output_rows]) == (["id", "prediction"], ["007", "'=1+1"])
    assert_allclose([float(row[-1]) for row in output_rows], expected)


def test_predict_with_format_1_model_matches_a_new_fit(run_cli):
    format_1_output = run_cli("predict", Path(__file__).with_name("format-1.model"), "t.csv")
    run_cli(f"{FIT_COMMAND} --alpha 1 --out m")
    assert_allclose(
        *(
            pd.read_csv(io.StringIO(text)).prediction
            for text in (format_1_output, run_cli("predict m t.csv"))
        )
    )


def test_fit_with_sparse_encoding_matches_dense_encoding(run_cli, monkeypatch):
    expected = json.loads(run_cli(f"{FIT_COMMAND} --alpha 1"))
    monkeypatch.setattr("spectre.tables.encoding._MAX_DENSE_SIZE", 0)
    monkeypatch.setattr("spectre.tables.encoding._SPARSE_RATIO", 0)
    assert json.loads(run_cli(f"{FIT_COMMAND} --alpha 1"))["coef"] == pytest.approx(
        expected["coef"]
    )


def test_predict_accepts_a_python_model_only_with_feature_names(run_cli, run_failing_cli):
    fit = spectre.fit(HOUSES[["area"]][:5], HOUSES.price[:5])
    fit.save("m")
    assert_allclose(
        pd.read_csv(io.StringIO(run_cli("predict m t.csv"))).prediction, fit.predict(HOUSES)
    )
    spectre.fit([[0.0], [1.0]], [0, 1]).save("m")
    assert "no column names" in run_failing_cli("predict m t.csv")


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        ("fit t.csv --target Prise", "Did you mean 'price'"),
        ("fit t.csv --target town --family gaussian", "'town' should hold numbers"),
        ("fit gone.csv --target price", "no file gone.csv"),
        ("fit empty.csv --target price", "is empty"),
        ("fit ragged.csv --target price", "ragged.csv|header"),
        (f"{FIT_COMMAND} --exclude area town garden rooms", "No column is left"),
        (f"{FIT_COMMAND} --weights rooms", "missing or negative in data row 4"),
        (f"{FIT_COMMAND} --folds 200", "more folds"),
        (f"{FIT_COMMAND} --alpha -1", "--alpha must be"),
        (f"{FIT_COMMAND} --plot p.xyz", "not supported"),
        (f"{FIT_COMMAND} --plot nowhere/p.png", "existing directory"),
        (f"{FIT_COMMAND} --plot t.csv", "would overwrite"),
        (f"{FIT_COMMAND} --encoding klingon", "unknown encoding"),
        ("predict t.csv t.csv", "not a saved Spectre fit"),
        ("predict m narrow.csv", "lacks a column.*'town'"),
    ],
)
def test_invalid_command_prints_one_error_and_changes_no_file(
    run_cli, run_failing_cli, command, pattern
):
    run_cli(f"{FIT_COMMAND} --alpha 1 --out m")
    HOUSES.drop(columns="town").to_csv("narrow.csv")
    Path("ragged.csv").write_text(HOUSES_CSV + "1,2,3,4,5,6,7,8\n", encoding="utf-8")
    Path("empty.csv").touch()
    Path("out").write_text("old")
    files_before = sorted(Path().iterdir())
    assert re.search(pattern, run_failing_cli(f"{command} --out out"))
    assert (Path("out").read_text(), sorted(Path().iterdir())) == ("old", files_before)
