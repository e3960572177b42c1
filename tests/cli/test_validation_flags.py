"""`--groups`, `--time`, `--scoring` and `--unpenalized`, against the Python functions."""

import json

import numpy as np
import pandas as pd
import pytest

import spectre

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
y = X[:, 0] + RNG.normal(size=60)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(y=y)
ORDER = RNG.permutation(60)


def fit_frame(run_cli, frame, flags):
    frame.to_csv("t.csv", index=False)
    return json.loads(run_cli(f"fit t.csv --target y --json {flags}"))


def assert_same_selection(report, **options):
    cv = spectre.cross_validate(X, y, standardize=True, **options)
    assert report["features"] == 3
    assert (report["alpha"], report["cv"]["error"]) == pytest.approx(
        (cv.best.alpha, cv.mean_error.min())
    )


def test_groups_and_scoring_are_passed_on(run_cli):
    report = fit_frame(run_cli, FRAME.assign(site=ORDER % 9), "--groups site --scoring mae")
    assert_same_selection(report, groups=ORDER % 9, scoring="mae")
    assert "mean absolute error" in run_cli("fit t.csv --target y --scoring mae")


def test_time_trains_on_earlier_rows_only(run_cli):
    frame = FRAME.assign(day=pd.Timestamp("2024-01-20") + pd.to_timedelta(ORDER // 2, "D"))
    frame["day"] = frame.day.dt.strftime("%d/%m/%Y")
    periods = ORDER // 20
    folds = [(periods < period, periods == period) for period in (1, 2)]
    assert_same_selection(fit_frame(run_cli, frame, "--time day --folds 2"), folds=folds)
    assert fit_frame(run_cli, frame, "--time day --keep day")["features"] == 4


@pytest.mark.parametrize("counts", [(50, 5, 5), (5, 50, 5), (5, 5, 50)])
def test_time_never_splits_equal_times(run_cli, run_failing_cli, counts):
    years = np.repeat([2020, 2021, 2022], counts)
    folds = [(years < year, years == year) for year in (2021, 2022)]
    report = fit_frame(run_cli, FRAME.assign(year=years), "--time year --folds 2")
    assert_same_selection(report, folds=folds)
    assert "below the 3 distinct times" in run_failing_cli("fit t.csv --target y --time year")


def test_unpenalized_columns_are_always_selected(run_cli, run_failing_cli):
    frame = FRAME.assign(arm=np.where(ORDER % 2, "drug", "placebo"))
    report = fit_frame(run_cli, frame, "--alpha 100 --unpenalized arm c")
    assert report["coef"].keys() == {"c", "arm=drug", "arm=placebo"}
    assert "not a feature" in run_failing_cli("fit t.csv --target y --unpenalized a --exclude a")


@pytest.mark.parametrize(
    ("name", "is_identifier"),
    [
        ("patient_id", True),
        ("storeID", True),
        ("Subject Id", True),
        ("uv index", False),
        ("acid", False),
    ],
)
def test_repeated_whole_numbers_are_an_identifier_only_by_name(run_cli, name, is_identifier):
    report = fit_frame(run_cli, FRAME.assign(**{name: 100 + ORDER % 9}), "--alpha 1")
    assert report["identifiers"] == [name] * is_identifier
