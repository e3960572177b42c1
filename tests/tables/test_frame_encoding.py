"""Raw tables in Python, against an explicitly encoded matrix."""

import datetime
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import spectre
from spectre.cli.main import main
from tests.oracle import require_data_file

RNG = np.random.default_rng(0)
ROW_COUNT = 90
DOSES, DAYS = RNG.integers(1, 50, ROW_COUNT), RNG.integers(0, 400, ROW_COUNT)
TOWNS = RNG.choice(["Ayr", "Köln", "NA", ""], ROW_COUNT)
IS_TREATED, IS_MISSING = RNG.random((2, ROW_COUNT)) < [[0.5], [0.1]]
START = datetime.datetime(2020, 1, 1)
COLUMNS = {
    "dose": [
        None if missing else int(dose) for dose, missing in zip(DOSES, IS_MISSING, strict=True)
    ],
    "town": [str(town) or None for town in TOWNS],
    "treated": IS_TREATED.tolist(),
    "day": [(START + datetime.timedelta(int(day))).date() for day in DAYS],
    "seen": [START + datetime.timedelta(hours=int(day) ** 2 % 97) for day in DAYS],
    "wait": [datetime.timedelta(hours=int(dose) % 7) for dose in DOSES],
    "fee": [Decimal(int(day) % 13) / 4 for day in DAYS],
}
EXPECTED = pd.DataFrame(
    {
        "dose": np.where(IS_MISSING, DOSES[~IS_MISSING].mean(), DOSES),
        **{f"town={town or '(missing)'}": town == TOWNS for town in ["", "Ayr", "Köln", "NA"]},
        "treated": IS_TREATED,
        "day": 18262 + DAYS,
        "seen": 18262 + DAYS**2 % 97 / 24,
        "wait": DOSES % 7 / 24,
        "fee": DAYS % 13 / 4,
    }
).astype(float)
X = EXPECTED.to_numpy()
y = (X - X.mean(axis=0)) / X.std(axis=0) @ RNG.normal(size=10) + RNG.normal(size=ROW_COUNT)
TABLE_BUILDERS = {
    "pandas": pd.DataFrame,
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas category": lambda columns: pd.DataFrame(columns).astype({"town": "category"}),
    "pandas object": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars category": lambda columns: pl.DataFrame(columns).cast({"town": pl.Categorical}),
    "polars lazy": pl.LazyFrame,
    "arrow": pa.table,
    "arrow dictionary": lambda columns: pa.table(
        columns | {"town": pa.array(columns["town"], pa.string()).dictionary_encode()}
    ),
}
OPTIONS = {"standardize": True, "missing": "mean"}


@pytest.mark.parametrize("name", TABLE_BUILDERS)
def test_each_library_gives_the_expected_features_and_predictions(name, tmp_path):
    build_table = TABLE_BUILDERS[name]
    fit = spectre.fit(build_table(COLUMNS), y, 0.01, **OPTIONS)
    expected = spectre.fit(X, y, 0.01, standardize=True)
    assert fit.feature_names == tuple(EXPECTED)
    assert_allclose(fit.coef, expected.coef, rtol=1e-6)
    fit.save(tmp_path / "model")
    for model in (fit, spectre.load(tmp_path / "model")):
        for build_other in (build_table, pd.DataFrame, pl.DataFrame, pa.table):
            assert_allclose(model.predict(build_other(COLUMNS)), expected.predict(X), atol=1e-6)
        assert model.score(build_table(COLUMNS), y) == pytest.approx(expected.score(X, y))
    row = np.flatnonzero(IS_MISSING)[0]
    single_row = {key: [values[row]] for key, values in COLUMNS.items()} | {"town": [None]}
    features = X[row].copy()
    features[1:5] = 1, 0, 0, 0
    assert_allclose(fit.predict(build_table(single_row)), expected.predict([features]), atol=1e-6)


def test_every_function_encodes_a_table():
    table = pd.DataFrame(COLUMNS)
    path, expected = spectre.fit_path(table, y, **OPTIONS), spectre.fit_path(X, y, standardize=True)
    assert_allclose(path.predict(table), expected.predict(X), atol=1e-5)
    cv = spectre.cross_validate(table, y > 0, family="binomial", **OPTIONS)
    expected = spectre.cross_validate(X, y > 0, family="binomial", standardize=True)
    assert_allclose(cv.best.predict_proba(table), expected.best.predict_proba(X), atol=1e-5)
    stability = spectre.stability_selection(table, y, subsamples=10, missing="mean")
    assert_allclose(stability.frequency, spectre.stability_selection(X, y, subsamples=10).frequency)
    assert stability.selected_features == EXPECTED.columns[stability.selected].tolist()


def test_time_zones_count_from_utc():
    times = pd.Series(COLUMNS["seen"]).dt.tz_localize("UTC")
    fit = spectre.fit(times.to_frame("seen"), y, 0)
    table = times.dt.tz_convert("Asia/Tokyo").to_frame("seen")
    for other in (table, pl.from_pandas(table), pa.table(table), table.astype(object)):
        assert_allclose(fit.predict(other), fit.predict(EXPECTED[["seen"]].to_numpy()))


@pytest.mark.parametrize("columns", [["dose"], ["dose", "town"]])
def test_null_is_an_error_that_names_the_option(columns):
    table = pd.DataFrame(COLUMNS)[columns]
    with pytest.raises(ValueError, match=r"'dose'.*missing=\"mean\""):
        spectre.fit(table, y)
    fit = spectre.fit(table[~IS_MISSING], y[~IS_MISSING], 0.01)
    with pytest.raises(ValueError, match=r"'dose'.*missing=\"mean\""):
        fit.predict(table)


def test_weighted_mean_matches_repeated_rows():
    table, counts = pd.DataFrame(COLUMNS)[["dose", "fee"]], np.arange(ROW_COUNT) % 3
    rows = np.arange(ROW_COUNT).repeat(counts)
    weighted = spectre.fit(table, y, 0.01, weights=counts, missing="mean")
    assert_allclose(
        weighted.coef, spectre.fit(table.iloc[rows], y[rows], 0.01, missing="mean").coef
    )


def test_unseen_value_matches_no_category_and_warns_once():
    table = pd.DataFrame(COLUMNS)[["town"]].assign(other=lambda frame: frame.town[::-1].to_numpy())
    fit = spectre.fit(table, y, 0.001)
    with pytest.warns(UserWarning, match="2 in 'town', 2 in 'other'") as caught:
        predictions = fit.predict(pd.DataFrame({"town": ["Oslo", "Rome"], "other": "Oslo"}))
    assert ([warning.filename for warning in caught], list(predictions)) == (
        [__file__],
        [fit.intercept] * 2,
    )


@pytest.mark.parametrize("table", [pd.DataFrame(COLUMNS), EXPECTED])
def test_predict_needs_only_the_selected_columns(table):
    factors = dict.fromkeys(table.columns.drop("fee"), np.inf)
    options = {"missing": "mean"} if "town" in table else {}
    fit = spectre.fit(table, y, 0.001, penalty_factor=factors, **options)
    assert fit.selected_features == ["fee"]
    assert_allclose(fit.predict(table[["fee"]]), fit.predict(X))
    empty_fit = spectre.fit(table, y, 1e9, **options)
    assert_allclose(empty_fit.predict(pd.DataFrame({"other": [1, 2]})), [y.mean()] * 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fee": "high"}, "'fee' holds text, but the training data had numbers"),
        ({"day": 3.0}, "'day' holds numbers, but the training data had dates"),
        ({"fee": np.inf}, "infinite.*'fee'"),
        ({"town": [[1]] * ROW_COUNT}, "'town' of X cannot be encoded"),
    ],
)
def test_predict_rejects_a_column_of_another_type(change, message):
    table = pd.DataFrame(COLUMNS)
    with pytest.raises(ValueError, match=message):
        spectre.fit(table, y, 1e-4, **OPTIONS).predict(table.assign(**change))


def test_numeric_category_matches_numbers_of_any_type():
    codes = DOSES % 3
    fit = spectre.fit(pd.DataFrame({"code": pd.Categorical(codes)}), codes**2, 0)
    assert fit.feature_names == ("code=0", "code=1", "code=2")
    for values in ([2, 1], [2.0, 1.0], ["2", "1"]):
        assert_allclose(fit.predict(pl.DataFrame({"code": values})), [4, 1])


def test_numbers_stored_as_text_warn():
    with pytest.warns(UserWarning, match="'dose' holds numbers as text"):
        spectre.fit(pd.DataFrame({"dose": DOSES.astype(str)}), y)


def test_many_levels_give_a_sparse_matrix(monkeypatch):
    table = pd.DataFrame({"level": (np.arange(6000) % 3000).astype(str), "x": np.arange(6000.0)})
    table["level"] = "level " + table.level
    matrices, validate_rows = [], spectre.inputs.options.Settings.validate_rows
    monkeypatch.setattr(
        "spectre.inputs.options.Settings.validate_rows",
        lambda self, X, y: matrices.append(X) or validate_rows(self, X, y),
    )
    target = 9000.0 * (table.level == "level 7")
    fit = spectre.fit(table, target, 1, l1_ratio=1, standardize=True)
    assert (matrices[0].nnz, fit.selected_features) == (11_999, ["level=level 7"])
    assert_allclose(fit.predict(table), fit.predict(matrices[0]))


def test_option_of_a_categorical_column_applies_to_all_its_features():
    factors = {"town": np.inf, "town=Ayr": 0}
    fit = spectre.fit(pd.DataFrame(COLUMNS), y, 1e-3, penalty_factor=factors, **OPTIONS)
    assert [name for name in fit.selected_features if "town" in name] == ["town=Ayr"]


def test_decimal_target_is_read_as_numbers():
    expected = spectre.fit(X, EXPECTED.fee, 0.1).coef
    for target in (COLUMNS["fee"], pd.Series(COLUMNS["fee"]), pl.Series(COLUMNS["fee"])):
        assert_allclose(spectre.fit(X, target, 0.1).coef, expected)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, y), {"missing": "mean"}, "missing needs X as one table"),
        (([(X, y)],), {"missing": "mean"}, "missing needs X and y in memory"),
        ((EXPECTED, y), {"missing": "median"}, "missing"),
        ((EXPECTED, y), {"feature_names": list(EXPECTED)}, "rename its columns"),
        ((X, y), {"feature_names": ["a"]}, "1 names, but X has 10"),
        (([(X, y)],), {"feature_names": ["a"]}, "1 names, but X has 10"),
        ((X, y), {"feature_names": ["a"] * 10}, "repeats 'a'"),
        ((pd.DataFrame({"a": TOWNS, "a=Ayr": y}), y), {}, "Two features would be named"),
    ],
)
def test_invalid_table_options_name_their_cause(data, options, message):
    with pytest.raises(ValueError, match=message):
        spectre.fit(*data, **options)


def test_models_move_between_python_and_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(COLUMNS)
    fit = spectre.fit(table, y, 1e-3, **OPTIONS)
    fit.save("python.model")
    table.assign(y=y).to_csv("t.csv", index=False)
    main(["predict", "python.model", "t.csv", "--out", "p.csv"])
    assert_allclose(pd.read_csv("p.csv").prediction, fit.predict(table), atol=1e-6)

    table.fillna({"dose": -999}).assign(y=y).to_csv("t.csv", index=False)
    main(
        [
            "fit",
            "t.csv",
            "--target",
            "y",
            "--missing=-999",
            "--alpha",
            "0.001",
            "--out",
            "cli.model",
        ]
    )
    main(["predict", "cli.model", "t.csv", "--out", "p.csv"])
    for raw in (table, pd.read_csv("t.csv"), pl.read_csv("t.csv", try_parse_dates=True)):
        predictions = spectre.load("cli.model").predict(raw)
        assert_allclose(predictions, pd.read_csv("p.csv").prediction, atol=1e-6)


def test_raw_ames_ranks_living_area_above_a_rare_roof():
    table = pd.read_csv(require_data_file("ames.csv"), keep_default_na=False, na_values=["NA", ""])
    prices = table.pop("SalePrice")
    fit = spectre.cross_validate(table, prices, **OPTIONS).best
    assert set(fit.to_frame().feature[:2]) == {"Gr Liv Area", "Overall Qual"}
    assert fit.score(table, prices) > 0.9


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.none() | st.text(min_size=1, max_size=3), min_size=2, max_size=12))
def test_least_squares_on_any_text_predicts_the_mean_of_each_value(values):
    target = np.random.default_rng(0).normal(size=len(values))
    expected = [target[[other == value for other in values]].mean() for value in values]
    for table in (
        pl.DataFrame({"x": values}, {"x": pl.String}),
        pd.DataFrame({"x": values}, dtype=object),
    ):
        if any(values):
            with warnings.catch_warnings(action="error"):
                assert_allclose(spectre.fit(table, target, 0).predict(table), expected, atol=1e-9)


def test_stored_pandas_index_is_not_a_feature():
    table = pa.table(EXPECTED.set_axis(y.argsort().argsort()))
    assert "__index_level_0__" in table.column_names
    for other in (table, pl.from_arrow(table)):
        assert spectre.fit(other, y).feature_names == tuple(EXPECTED)


def test_null_that_training_lacked_is_an_unseen_category():
    fit = spectre.fit(pd.DataFrame({"town": np.where(IS_TREATED, "Ayr", "Oban")}), y, 0.001)
    with pytest.warns(UserWarning, match="2 in 'town'"):
        fit.predict(pd.DataFrame({"town": [None, "", "Ayr"]}))
