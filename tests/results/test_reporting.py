"""Tables, names and notebook displays of the results."""

from xml.etree import ElementTree

import narwhals
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose

import spectre
from tests.results.test_serialization import FORMAT_1_FILE

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 4)) * [1000, 0.001, 1, 1] + 5
y = X @ [0.005, -1000, 2, 0] + RNG.normal(size=80) / 10
NAMES = ["area", "<script>$x$\x1b[2J", "age", "noise"]
OPTIONS = {"l1_ratio": 1, "standardize": True}


@pytest.mark.parametrize("build_table", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("intercept", [True, False])
def test_frame_ranks_by_effect_in_the_library_of_the_input(build_table, intercept, tmp_path):
    table = build_table(dict(zip(NAMES, X.T, strict=True)))
    fit = spectre.fit(table, y, 0.1, intercept=intercept, **OPTIONS)
    fit.save(tmp_path / "model")
    effects = fit.coef * X.std(axis=0)
    order = np.argsort(-abs(effects))[: len(fit.support)]
    for model in (fit, spectre.load(tmp_path / "model")):
        assert type(model.to_frame()) is type(table)
        assert narwhals.from_native(model.to_frame()).to_dict(as_series=False) == {
            "feature": [NAMES[index] for index in order],
            "coef": fit.coef[order].tolist(),
            "effect": pytest.approx(effects[order].tolist()),
        }
    assert spectre.fit(table, y, 1e12).to_frame().shape == (0, 3)


def test_frame_has_an_output_column_for_several_outputs_or_classes():
    fit = spectre.fit(torch.tensor(X), torch.tensor(np.c_[y, X[:, 3]]), 0.1, **OPTIONS)
    frame = fit.to_frame()
    assert frame[frame.output == 1].feature.tolist() == ["x3"]
    labels = np.array(["low", "middle", "top"])[np.digitize(y, np.quantile(y, [0.3, 0.7]))]
    frame = spectre.fit(X, labels, 0.05, family="multinomial", **OPTIONS).to_frame()
    assert frame.query("feature == 'x0' and coef > 0").output.tolist() == ["top"]


def test_frame_of_format_1_fit_has_no_effects():
    frame = spectre.load(FORMAT_1_FILE).to_frame()
    assert frame.effect.isna().all()
    assert frame.coef.abs().is_monotonic_decreasing


@pytest.mark.parametrize(
    "data", [(X, y), (scipy.sparse.csr_array(X), y), ([(X, y)],), (spectre.Moments().update(X, y),)]
)
def test_feature_names_label_any_input(data):
    fit = spectre.fit(
        *data, alpha=0.1, feature_names=np.array(NAMES), penalty_factor={"age": np.inf}, **OPTIONS
    )
    assert fit.selected_features[:2] == NAMES[:2]
    assert "age" not in fit.selected_features
    assert_allclose(fit.predict(pd.DataFrame(X, columns=NAMES).iloc[:, ::-1]), fit.predict(X))


@pytest.mark.parametrize(
    "function", [spectre.fit, spectre.fit_path, spectre.cross_validate, spectre.stability_selection]
)
def test_displays_keep_names_as_text(function):
    names = [NAMES[1], "b&c", *NAMES[2:]]
    result = function(X, y, feature_names=names, **OPTIONS)
    root = ElementTree.fromstring(result._repr_html_().replace("\x1b", "ESC"))
    assert root.find(".//script") is None
    assert root.find(".//td").text == names[0].replace("\x1b", "ESC")
    assert r": <script>$x$\x1b[2J" in repr(result)
