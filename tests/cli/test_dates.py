"""Date and duration columns. In every table, y increases by 2 per day."""

from pathlib import Path

import pandas as pd
import pytest

DAYS = pd.Series([0, 0, 3, 8, 14, 21, 40, 400])
START = pd.Timestamp("2020-01-01")
TIMES = START + pd.to_timedelta(DAYS * 24 + [0, 6, 12, 18] * 2, "h")


def write_csv(file, values, days=None):
    columns = {"day": list(values)} | ({} if days is None else {"y": 2 * days + 2})
    pd.DataFrame(columns).to_csv(file, index=False)


def count_days(times):
    return (times - START) / pd.Timedelta(days=1)


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%m/%d/%y",
        "%d %b %Y",
        "%A, %B %d, %Y",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S.%f",
        "%m/%d/%Y %I:%M %p",
    ],
)
def test_fit_encodes_a_date_as_days(run_fit, run_predict, date_format):
    times = TIMES if ":" in date_format else TIMES.dt.normalize()
    write_csv("t.csv", times.dt.strftime(date_format), count_days(times))
    # The second date is ambiguous without the order of the training file.
    write_csv("new.csv", pd.to_datetime(["2020-01-30", "2020-02-01"]).strftime(date_format))
    assert run_fit("t.csv")["coef"] == pytest.approx({"day": 2})
    assert run_predict("new.csv") == pytest.approx([60, 64])


def test_fit_requires_date_format_for_ambiguous_dates(run_fit, run_predict, run_failing_cli):
    write_csv("t.csv", ["01/02/2020", "02/02/2020", "05/03/2020"], pd.Series([31, 32, 64]))
    message = run_failing_cli("fit t.csv --target y --alpha 0")
    assert "--date-format '%d/%m/%Y' or --date-format '%m/%d/%Y'" in message
    assert run_fit("t.csv --date-format %d/%m/%Y")["coef"] == pytest.approx({"day": 2})
    write_csv("new.csv", ["02/01/2020", "02/01/2020 12:00", "2020-01-30"])
    assert run_predict("new.csv") == pytest.approx([4, 5, 60])
    assert run_predict("new.csv --date-format %m/%d/%Y") == pytest.approx([64, 65, 60])


@pytest.mark.parametrize("date_format", ["%b-%y", "%a %b %d %H:%M:%S %Y"])
def test_fit_requires_date_format_for_an_ambiguous_year(run_fit, run_failing_cli, date_format):
    times = pd.Series(pd.date_range(START, periods=3, freq="MS"))
    write_csv("t.csv", times.dt.strftime(date_format), count_days(times))
    assert "--date-format" in run_failing_cli("fit t.csv --target y --alpha 0")
    assert run_fit("t.csv --date-format", date_format)["coef"] == pytest.approx({"day": 2})


def test_predict_rejects_ambiguous_dates_after_iso_training(run_fit, run_failing_cli):
    write_csv("t.csv", TIMES, count_days(TIMES))
    run_fit("t.csv")
    write_csv("new.csv", ["01/02/2020"])
    assert "--date-format" in run_failing_cli("predict m new.csv")


@pytest.mark.parametrize(
    ("value", "flags"),
    [
        ("unknown", ""),
        ("30/02/2020", ""),
        ("01/31/2020", ""),
        ("01/31/2020", "--date-format %d/%m/%Y"),
        ("16/01/2020 10:00 EST", ""),
    ],
)
def test_fit_error_names_the_invalid_date(run_failing_cli, value, flags):
    write_csv("t.csv", ["13/01/2020", "14/01/2020", "15/01/2020", value], DAYS[:4])
    assert f"{value!r} in data row 4" in run_failing_cli(f"fit t.csv --target y --alpha 0 {flags}")


@pytest.mark.parametrize("date_format", ["%Q", "dd/mm/yyyy", "%d%d"])
def test_fit_rejects_invalid_date_format(run_failing_cli, date_format):
    assert "--date-format must be" in run_failing_cli(
        f"fit t.csv --target y --date-format {date_format}"
    )


def test_date_format_reads_integer_dates(run_fit, run_predict):
    write_csv("t.csv", TIMES.dt.strftime("%Y%m%d"), DAYS)
    write_csv("new.csv", [20200130])
    run_fit("t.csv --date-format %Y%m%d")
    assert run_predict("new.csv") == pytest.approx([60])


def test_predict_applies_utc_offsets_and_imputes_missing_dates(run_fit, run_predict):
    write_csv("t.csv", TIMES, count_days(TIMES))
    Path("new.csv").write_text("day,note\n2020-01-30T06:00:00+06:00,a\nNA,b\n")
    run_fit("t.csv")
    assert run_predict("new.csv") == pytest.approx([60, 2 * count_days(TIMES).mean() + 2])


@pytest.mark.parametrize(
    "column",
    [
        TIMES,
        TIMES.dt.tz_localize("Asia/Tokyo"),
        (TIMES - START).astype("timedelta64[ns]"),
        (TIMES - START).astype("timedelta64[s]") - pd.Timedelta(days=5),
    ],
)
def test_parquet_and_csv_agree_on_temporal_columns(run_fit, run_predict, column):
    frame = pd.DataFrame({"day": column, "y": 2 * count_days(TIMES)})
    frame.to_parquet("t.parquet")
    frame.to_csv("t.csv", index=False)
    assert run_fit("t.parquet")["coef"] == pytest.approx({"day": 2})
    assert run_predict("t.csv") == pytest.approx(frame.y.tolist(), abs=1e-8)


@pytest.mark.parametrize(
    "values",
    [
        ["00:00", "06:00", "18:00"],
        ["12:00:00", "18:00:00", "30:00:00"],
        ["PT12H", "PT18H", "P1DT6H"],
        ["1 day", "1 day, 6:00:00", "1.75 days"],
    ],
)
def test_fit_encodes_a_duration_as_days(run_fit, values):
    write_csv("t.csv", values, pd.Series([0, 0.25, 0.75]))
    assert run_fit("t.csv")["coef"] == pytest.approx({"day": 2})


def test_categorical_flag_keeps_dates_as_categories(run_fit):
    write_csv("t.csv", TIMES.dt.date, DAYS)
    assert run_fit("t.csv --categorical day")["features"] == 7
