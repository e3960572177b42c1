"""Tables as input: conversion, and matching of columns by name."""

import datetime
from decimal import Decimal

import dask.dataframe
import duckdb
import narwhals
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose

import spectre
from spectre.parametric import ElasticLinear
from spectre.sklearn import Lasso
from tests.oracle import make_regression

X, y = make_regression(feature_count=4)
X[:, 1], X[:, 2] = X[:, 1] > 0, X[:, 2].round()
COLUMNS = {"dose": X[:, 0], "treated": X[:, 1] > 0, "age": X[:, 2].astype(int), "mass": X[:, 3]}
for_each_library = pytest.mark.parametrize("build_table", [pd.DataFrame, pl.DataFrame, pa.table])


@for_each_library
def test_fit_on_table_matches_array_and_keeps_feature_names(build_table):
    for target in (pd.Series(y), pl.Series(y), pa.chunked_array([y]), build_table({"y": y})):
        fit = spectre.fit(build_table(COLUMNS), target, 0.01)
        assert_allclose(fit.coef.ravel(), spectre.fit(X, y, 0.01).coef)
    assert fit.feature_names == tuple(COLUMNS)
    for entry_point in (
        spectre.fit,
        spectre.fit_path,
        spectre.cross_validate,
        spectre.stability_selection,
    ):
        assert any(name in repr(entry_point(build_table(COLUMNS), 9 * y)) for name in COLUMNS)


@for_each_library
def test_predict_matches_columns_by_name(build_table):
    module = ElasticLinear(model=torch.nn.Linear(4, 1), alpha=0.01).fit(build_table(COLUMNS), y)
    models = [
        spectre.fit(build_table(COLUMNS), y, 0.01),
        spectre.fit_path(build_table(COLUMNS), y),
        spectre.cross_validate(build_table(COLUMNS), y).best,
        Lasso(0.01).fit(build_table(COLUMNS), y),
        module,
    ]
    reordered_table = build_table({"note": ["text"] * 60} | dict(reversed(COLUMNS.items())))
    for model in models:
        assert_allclose(
            model.predict(reordered_table), model.predict(build_table(COLUMNS)), rtol=1e-6
        )
        with pytest.raises(ValueError, match="age"):
            model.predict(build_table({name: COLUMNS[name] for name in COLUMNS if name != "age"}))
    assert models[0].score(reordered_table, y) == pytest.approx(models[0].score(X, y))


def test_fit_matches_columns_of_each_batch_to_the_first():
    frame = pd.DataFrame(COLUMNS)
    fit = spectre.fit([(frame[:30], y[:30]), (frame.iloc[30:, ::-1], y[30:])], alpha=0.01)
    assert_allclose(fit.coef, spectre.fit(X, y, 0.01).coef)


def test_per_feature_options_accept_column_names():
    expected = spectre.fit(X, y, 5, penalty_factor=[1, 1, 0, 1], upper=[0, 9, 9, 9]).coef
    upper = pd.Series([9, 9, 9, 0], index=list(COLUMNS)[::-1])
    fit = spectre.fit(pd.DataFrame(COLUMNS), y, 5, penalty_factor={"age": 0}, upper=upper)
    assert_allclose(fit.coef, expected)
    with pytest.raises(ValueError, match="Did you mean 'age'"):
        spectre.fit(pd.DataFrame(COLUMNS), y, penalty_factor={"Age": 0})


@for_each_library
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1.5"] * 60, "'odd' holds text. Convert it to numbers"),
        ([datetime.datetime(2020, 1, 1)] * 60, "'odd' holds values of type Datetime"),
        ([1] * 59 + [None], r"NaN at X\[59, 4\].*'odd'. Fill or drop"),
        ([True] * 59 + [None], r"NaN at X\[59, 4\].*'odd'"),
    ],
)
def test_module_and_batches_name_a_non_numeric_column(build_table, values, message):
    table = build_table(COLUMNS | {"odd": values})
    with pytest.raises(ValueError, match=message):
        ElasticLinear(model=torch.nn.Linear(5, 1)).fit(table, y)
    with pytest.raises(ValueError, match=message):
        spectre.fit([(table, y)])


def test_fit_converts_numeric_pandas_dtypes_and_rejects_others():
    frame, expected = pd.DataFrame(COLUMNS), spectre.fit(X, y, 0.01).coef
    decimal_frame = frame.assign(age=[Decimal(int(age)) for age in frame.age])
    sparse = pd.DataFrame(X).astype(pd.SparseDtype(float, 0.0))
    for equivalent_frame in (frame.convert_dtypes(), frame.astype(object), decimal_frame, sparse):
        assert_allclose(spectre.fit(equivalent_frame, y, 0.01).coef, expected)
    with pytest.raises(ValueError, match=r"'age' of X mixes types.*'n/a'"):
        spectre.fit(frame.assign(age=[1] * 59 + ["n/a"]), y)
    with pytest.raises(ValueError, match="unique column names"):
        spectre.fit(frame.rename(columns={"age": "dose"}), y)


def test_estimator_and_module_read_a_numeric_category_as_numbers():
    frame, expected = pd.DataFrame(COLUMNS), spectre.fit(X, y, 0.01, l1_ratio=1).coef
    for dtype in ("category", str):
        assert_allclose(Lasso(0.01).fit(frame.astype({"age": dtype}), y).coef_, expected)
    module = ElasticLinear(model=torch.nn.Linear(4, 1).double(), alpha=0.01, l1_ratio=1)
    assert_allclose(
        module.fit(frame.astype({"age": "category"}), y).weight[0].detach().cpu(), expected
    )


class ArrowStream:
    """A table that implements only the Arrow PyCapsule protocol."""

    def __init__(self, columns):
        self._table = pa.table(columns)

    def __arrow_c_stream__(self, requested_schema=None):
        return self._table.__arrow_c_stream__(requested_schema)


OTHER_TABLE_TYPES = {
    "record batch": pa.record_batch,
    "record batch reader": lambda columns: pa.table(columns).to_reader(),
    "protocol only": ArrowStream,
    "polars lazy": pl.LazyFrame,
    "narwhals": lambda columns: narwhals.from_native(pd.DataFrame(columns)),
    "duckdb": lambda columns: duckdb.from_arrow(pa.table(columns)),
    "dask": lambda columns: dask.dataframe.from_pandas(pd.DataFrame(columns), npartitions=2),
}


@pytest.mark.parametrize("name", OTHER_TABLE_TYPES)
def test_other_table_types_are_matched_by_name(name):
    build_table, reversed_columns = OTHER_TABLE_TYPES[name], dict(reversed(COLUMNS.items()))
    fit = spectre.fit(build_table(COLUMNS), y, 0.01)
    assert fit.feature_names == tuple(COLUMNS)
    assert fit.score(build_table(reversed_columns), y) == pytest.approx(fit.score(X, y))
    for model in (
        fit,
        spectre.fit_path(build_table(COLUMNS), y, 3),
        ElasticLinear(model=torch.nn.Linear(4, 1), alpha=0.01).fit(build_table(COLUMNS), y),
        Lasso(0.01).fit(build_table(COLUMNS), y),
    ):
        expected = model.predict(pd.DataFrame(COLUMNS))
        assert_allclose(model.predict(build_table(reversed_columns)), expected, rtol=1e-6)
