"""Files as people save them. In each, y = 1 + 2a + 3b."""

import csv
import gzip
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from spectre.cli.main import main
from tests.cli.test_table_reader import CSV, EXPECTED_COEF, FRAME

DIRECTORY = Path(__file__).with_name("tables")
SKIPPED_LINES = {
    "padded_title.csv": "Quarterly figures",
    "footnote.tsv": "Source: survey office",
    "total_row.csv": "Total, 43",
}
SPECIAL_FILES = {"no_header.csv", "counts_not_a_total.csv"}


@pytest.mark.parametrize(
    "name", sorted({file.name for file in DIRECTORY.iterdir()} - SPECIAL_FILES)
)
def test_fit_and_predict_read_every_data_row(run_fit, run_predict, capsys, name):
    report = run_fit("", DIRECTORY / name)
    assert {key: report["coef"][key] for key in "ab"} == EXPECTED_COEF
    assert report["features"] == 2 + (name == "dotted_dates.csv")
    expected = FRAME.y.tolist() + [23.75] * (name == "excel_error.csv")
    assert run_predict("", DIRECTORY / name) == pytest.approx(expected)
    main(["predict", "m", str(DIRECTORY / name)])
    notes = re.findall("Skipped.*", capsys.readouterr().err)
    assert [SKIPPED_LINES[name] in note for note in notes] == [True] * (name in SKIPPED_LINES)


def test_last_count_that_equals_the_sum_is_data(run_fit):
    assert run_fit("", DIRECTORY / "counts_not_a_total.csv")["rows"] == 11


@pytest.mark.parametrize("label", ["Average", "Total Recall", "ALL"])
def test_category_named_like_a_summary_is_data(run_fit, label):
    FRAME.assign(grade=["Good"] * 7 + [label], year=1990).to_csv("t.csv", index=False)
    assert run_fit("t.csv")["rows"] == 8


def test_total_and_mean_are_both_skipped(run_fit):
    text = (DIRECTORY / "total_row.csv").read_text()
    Path("t.csv").write_text(text + "Mean,5.4,5,27\n")
    assert run_fit("t.csv")["rows"] == 8


def test_file_without_a_header_is_rejected(run_failing_cli):
    Path("t.csv").write_bytes((DIRECTORY / "no_header.csv").read_bytes())
    assert "a header row is required" in run_failing_cli("fit t.csv --target y")


@pytest.mark.parametrize("line", ["4,2", "4", "A", "New York;1;2", "s7,8", "4,2,15,1", "1,5,2,5,9"])
@pytest.mark.parametrize("position", [1, 4, 9])
def test_malformed_row_is_never_skipped(run_failing_cli, line, position):
    lines = CSV.splitlines()
    Path("t.csv").write_text("\n".join([*lines[:position], line, *lines[position:]]))
    assert repr(line) in run_failing_cli("fit t.csv --target y")


def test_compressed_file_is_read(run_fit):
    Path("t.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    assert run_fit("t.csv.gz")["coef"] == EXPECTED_COEF


def test_sheet_is_selected_by_name_and_saved(run_fit, run_predict, run_failing_cli):
    frame = FRAME.assign(a=FRAME.a / 4, day=pd.date_range("2024-01-01", periods=8, freq="36h"))
    with pd.ExcelWriter("t.xlsx") as writer:
        pd.DataFrame({"about": ["nothing"]}).to_excel(writer, sheet_name="Cover", index=False)
        frame.to_excel(writer, sheet_name="Data", index=False, startrow=2, startcol=1)
    assert "['Cover', 'Data']" in run_failing_cli("fit t.xlsx --target y --sheet Other")
    report = run_fit("t.xlsx --sheet Data --decimal ,")
    assert (report["coef"]["a"], report["features"]) == (pytest.approx(8), 3)
    assert run_predict("t.xlsx") == pytest.approx(FRAME.y.tolist())
    Path("t.xlsx").write_text(CSV)
    assert "not a spreadsheet" in run_failing_cli("fit t.xlsx --target y")


def test_inferred_decimal_comma_is_saved(run_fit, run_predict):
    FRAME.assign(a=FRAME.a / 4).to_csv("t.csv", index=False, sep=";", decimal=",")
    assert run_fit("t.csv")["coef"] == pytest.approx({"a": 8, "b": 3})
    Path("new.csv").write_text("a;b\n1,250;0\n")
    assert run_predict("new.csv") == pytest.approx([11])


@pytest.mark.parametrize(
    ("values", "expected"),
    [(["1,5", "2,25"], [1.5, 2.25]), (["1.5", "", "2"], [1.5, 5.375, 2]), (["7"], [7])],
)
def test_file_of_one_column_is_not_split(run_fit, run_predict, values, expected):
    FRAME.assign(y=FRAME.a).rename(columns={"a": "dose in mg"}).drop(columns="b").to_csv(
        "t.csv", index=False
    )
    run_fit("t.csv")
    Path("new.csv").write_text("\n".join(["dose in mg", *values]) + "\n")
    assert run_predict("new.csv") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("format_value", "flag_count"),
    [
        ("{},250".format, 2),
        ("{} 250".format, 1),
        ("{}'250".format, 1),
        (lambda a: "n'a" if a == 9 else a, 1),
    ],
)
def test_every_suggested_flag_works(run_fit, run_failing_cli, format_value, flag_count):
    FRAME.assign(a=FRAME.a.map(format_value)).to_csv("t.csv", index=False, sep=";")
    message = run_failing_cli("fit t.csv --target y")
    suggestions = re.search(r"pass (--.*?) \. ", message)[1].split(" or ")
    assert len(suggestions) == flag_count
    for flags in suggestions:
        assert run_fit("t.csv", *shlex.split(flags))["rows"] == 8


def test_one_run_reports_every_column_with_a_problem(run_fit, run_failing_cli):
    Path("t.csv").write_text(CSV)
    run_fit("t.csv")
    Path("t.csv").write_text(CSV + "tbd,3 m,lost\n")
    for command, names in (("fit t.csv --target y", "yab"), ("predict m t.csv", "ab")):
        assert re.findall(r"error: The column '(\w)'", run_failing_cli(command)) == list(names)


@pytest.mark.parametrize("row", ["$4,0.02", "€4,2%"])
def test_predict_rejects_another_unit(run_fit, run_predict, run_failing_cli, row):
    run_fit("", DIRECTORY / "currency_percent.csv")
    Path("new.csv").write_text("a,b\n4,2%\n-$1,0\n")
    assert run_predict("new.csv") == pytest.approx([15, -1])
    Path("new.csv").write_text(f"a,b\n{row}\n", encoding="utf-8")
    assert "another unit" in run_failing_cli("predict m new.csv")


def test_wide_table_is_found_below_many_comments(run_fit):
    wide = FRAME.join(pd.DataFrame(0.123456789, FRAME.index, range(10_000)).add_prefix("gene"))
    comments = "".join(f"!Series_note\t{index}\n" for index in range(60))
    Path("t.tsv").write_text(comments + wide.to_csv(sep="\t", index=False))
    report = run_fit("t.tsv")
    assert (report["features"], report["coef"]) == (10_002, EXPECTED_COEF)


def test_unquoted_decimal_comma_is_not_a_row_name(run_fit, run_failing_cli):
    run_fit("", DIRECTORY / "aligned.txt")
    Path("new.csv").write_text("a,b\n1,5,2\n")
    assert "header has 2 fields, but its rows have 3" in run_failing_cli("predict m new.csv")


@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.parametrize("quoted_rows", [[5], [2, 6]])
def test_unclosed_quote_loses_no_rows(run_fit, run_failing_cli, position, quoted_rows):
    frame = pd.concat([FRAME] * 2)
    frame.insert(position, "pipe", ['"wide' if row in quoted_rows else "thin" for row in range(16)])
    frame.to_csv("t.csv", index=False, quoting=csv.QUOTE_NONE, quotechar="'")
    assert "--quote" in run_failing_cli("fit t.csv --target y")
    assert run_fit("t.csv --quote=")["rows"] == 16


def test_quoted_value_may_span_lines(run_fit):
    FRAME.assign(note=["Good, dry,\nbig, old, dark, cheap", "ok"] * 4).to_csv("t.csv", index=False)
    assert run_fit("t.csv")["rows"] == 8


def test_minus_sign_is_a_class_beside_a_plus_sign(run_cli):
    FRAME.assign(y=["-", "-", "-", "+", "++", "+", "++", "NA"]).to_csv("t.csv", index=False)
    assert "classes +, ++, -" in run_cli("fit t.csv --target y --alpha 0.1")


def test_predict_keeps_a_null_last_row_of_parquet(run_fit, run_predict):
    run_fit("", DIRECTORY / "aligned.txt")
    FRAME.reindex([0, 1, 99]).to_parquet("new.parquet", index=False)
    assert run_predict("new.parquet") == pytest.approx([15, 30, FRAME.y.mean()])


def test_row_names_are_noted(capsys):
    main(["fit", str(DIRECTORY / "r_write_table.csv"), "--target", "y", "--alpha", "1"])
    assert "'r1' is read as a row name" in capsys.readouterr().err
