"""Table parsing. Here y = 1 + 2a + 3b, so a parsing error changes the coefficients."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FRAME = pd.DataFrame({"a": [4, 7, 2, 9, 4, 6, 3, 8], "b": [2, 5, 9, 1, 6, 2, 7, 8]})
FRAME["y"] = 1 + 2 * FRAME.a + 3 * FRAME.b
CSV = FRAME.to_csv(index=False, lineterminator="\n")
EXPECTED_COEF = pytest.approx({"a": 2, "b": 3})


def write_table(frame, file):
    if file.endswith("parquet"):
        frame.to_parquet(file, index=False)
    else:
        frame.to_csv(file, index=False)


def test_predict_applies_saved_missing_values(run_fit, run_predict):
    Path("t.csv").write_text(CSV + "-999,4,23.75\n")
    Path("new.csv").write_text("a,b\n-999,4\n")
    run_fit("t.csv --missing=-999")
    assert run_predict("new.csv") == pytest.approx([23.75])
    assert run_predict("new.csv --missing=") == pytest.approx([-1985])


def test_predict_applies_saved_number_format(run_fit, run_predict):
    rows = [
        f"{a}.250;{b};{1 + 2 * (1000 * a + 250) + 3 * b}" for a, b, _ in FRAME.to_numpy().tolist()
    ]
    Path("t.csv").write_text("\n".join(["a;b;y", *rows]))
    Path("new.csv").write_text("a;b\n5.250;4\n2.100;1\n")
    run_fit("t.csv --decimal , --thousands .")
    assert run_predict("new.csv") == pytest.approx([10513, 4204])
    assert run_predict("new.csv --decimal .") == pytest.approx([23.5, 8.2])


def test_predict_applies_saved_layout_options(run_fit, run_predict, run_failing_cli):
    Path("t.csv").write_text("Größe::\n" + CSV.replace(",", ":"), encoding="utf-16")
    run_fit("t.csv --skip 1 --separator : --encoding utf-16")
    assert run_predict("t.csv") == pytest.approx(FRAME.y.tolist())
    FRAME.to_parquet("new.parquet")
    assert run_predict("new.parquet") == pytest.approx(FRAME.y.tolist())
    Path("new.csv").write_text(CSV)
    assert "--encoding=utf-16 --skip=1" in run_failing_cli("predict m new.csv")
    overrides = "--skip 0 --separator , --encoding utf-8"
    assert run_predict(f"new.csv {overrides}") == pytest.approx(FRAME.y.tolist())


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (CSV + "-999,4,23.75\n-999.0,1,14.75\n", "--missing -999"),
        (CSV + "-9.99e2,4,23.75\nNone,1,14.75\n", "--missing -999.00"),
        (CSV + "0.0,4,23.75\n0,1,14.75\n", "--missing 0"),
        (
            CSV.replace(",", ";") + "-9.999;4;23,75\n-9999,0;1;14,75\n",
            "--missing -9999 --decimal , --thousands .",
        ),
    ],
)
def test_numeric_missing_value_matches_any_number_format(run_fit, content, flags):
    Path("t.csv").write_text(content)
    report = run_fit(f"t.csv {flags}")
    assert (report["coef"], report["missing_values"]) == (EXPECTED_COEF, {"a": 2})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_numeric_missing_value_applies_to_parquet(run_fit, dtype):
    frame = pd.concat([FRAME, pd.DataFrame({"a": [-999.9, 1], "b": 4, "y": [23.75, -999.9]})])
    write_table(frame.astype(dtype), "t.parquet")
    report = run_fit("t.parquet --missing -999.9")
    assert (report["coef"], report["rows_without_target"]) == (EXPECTED_COEF, 1)


def test_apostrophes_are_not_quotes(run_fit):
    towns = ["Ghent", "'s-Gravenzande", "Ghent", "Lyon", "Ghent", "Lyon", "Sant'", "Lyon"]
    write_table(pd.concat([FRAME.assign(town=towns)[["town", "a", "b", "y"]]] * 3), "t.csv")
    report = run_fit("t.csv")
    assert (report["rows"], report["coef"]["a"]) == (24, pytest.approx(2))


def test_quote_flag_reads_single_quotes(run_fit, run_predict):
    FRAME.to_csv("t.csv", index=False, quotechar="'", quoting=1)
    assert run_fit("t.csv --quote '")["coef"] == EXPECTED_COEF
    assert run_predict("t.csv") == pytest.approx(FRAME.y.tolist())


def test_fit_parses_quotes_after_the_type_inference_sample(run_fit):
    padding = "x" * 500
    rows = f"{padding},1\nb,2\n" * 35_000
    Path("t.csv").write_text(f'town,y\n{rows}"b",2\n"c, ""d""",3\n')
    assert Path("t.csv").stat().st_size > 2**24
    assert run_fit("t.csv")["coef"].keys() <= {f"town={padding}", "town=b", 'town=c, "d"'}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_names_that_differ_in_case_stay_distinct(run_fit, run_predict, run_failing_cli, suffix):
    write_table(FRAME.rename(columns={"a": "t", "b": "T"}), f"t.{suffix}")
    write_table(pd.DataFrame({"T": [1], "t": [10]}), f"new.{suffix}")
    assert run_fit(f"t.{suffix}")["coef"] == pytest.approx({"t": 2, "T": 3})
    assert run_predict(f"new.{suffix}") == pytest.approx([24])
    run_fit(f"t.{suffix} --exclude T")
    Path("new.csv").write_text("T,note\n1,x\n")
    assert "'T' was a different column" in run_failing_cli("predict m new.csv")


@pytest.mark.parametrize("index", [[5, 9, 2, 30, 7, 11, 4, 8], [0, 1, 2, 3] * 2, list("aabbccdd")])
def test_pandas_index_in_parquet_is_not_a_feature(run_fit, index):
    FRAME.set_axis(index).to_parquet("t.parquet")
    report = run_fit("t.parquet")
    assert (report["features"], report["coef"]) == (2, EXPECTED_COEF)


def test_repeated_pandas_index_in_csv_is_not_a_feature(run_fit):
    pd.concat([FRAME, FRAME]).to_csv("t.csv")
    assert run_fit("t.csv")["features"] == 2


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(("training_type", "new_type"), [(float, int), (int, float)])
def test_numeric_category_matches_by_value(run_fit, run_predict, suffix, training_type, new_type):
    codes = np.array([1, 2, 3] * 2)
    write_table(pd.DataFrame({"code": codes.astype(training_type), "y": codes**2}), "t.csv")
    write_table(pd.DataFrame({"code": codes[:3].astype(new_type)}), f"new.{suffix}")
    run_fit("t.csv --categorical code")
    assert run_predict(f"new.{suffix}") == pytest.approx([1, 4, 9])


def test_numeric_categories_merge_only_a_zero_fraction(run_fit, run_predict):
    Path("t.csv").write_text("code,y\n1,1\n1.0,1\n2.1,2\n2.10,3\n007,4\n3.50,5\n")
    Path("new.csv").write_text("code\n1.00\n2.1\n2.10\n7\n3.5\n")
    assert run_fit("t.csv --categorical code")["features"] == 5
    assert run_predict("new.csv") == pytest.approx([1, 2, 3, 4, 5])
