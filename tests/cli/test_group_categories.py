"""The flags `--group-categories` and `--within-group-ratio`."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import spectre
from tests.oracle import require_data_file


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.choice(list("pqrs"), 120) for name in ("soil", "seed")})
    table["rain"] = rng.normal(size=120).round(3)
    table["y"] = (table["rain"] + 2 * (table["soil"] == "p") + rng.normal(size=120) / 5).round(3)
    table.to_csv("table.csv", index=False)
    return table


@pytest.mark.parametrize("ratio", [0, 0.8])
def test_fit_matches_the_function_and_saves_the_groups(table, run_cli, run_predict, ratio):
    command = "fit table.csv --target y --alpha 0.2 --l1-ratio 1 --group-categories --out m"
    report = json.loads(run_cli(command, "--json", "--within-group-ratio", ratio))
    options = {"feature_groups": "columns", "within_group_ratio": ratio, "standardize": True}
    expected = spectre.fit(table.drop(columns="y"), table["y"], 0.2, l1_ratio=1, **options)
    assert report["selected_columns"] == spectre.load("m").selected_groups == ["soil", "rain"]
    assert len(report["coef"]) == (2 if ratio else 5)
    assert_allclose(run_predict("table.csv"), expected.predict(table), rtol=1e-6)
    assert "5 features selected from 2 columns" in run_cli(command)


def test_ratio_without_groups_is_rejected(table, run_failing_cli):
    message = run_failing_cli("fit table.csv --target y --within-group-ratio 0.5")
    assert "--within-group-ratio needs --group-categories" in message


def test_cross_validation_on_raw_ames_selects_whole_columns(run_cli):
    arguments = require_data_file("ames.csv"), "--target", "SalePrice", "--unpenalized", "Street"
    report = json.loads(run_cli("fit --group-categories --json --folds 2 --out m", *arguments))
    columns = [name.partition("=")[0] for name in spectre.load("m").feature_names]
    assert report["converged"]
    assert 10 < len(report["selected_columns"]) < len(set(columns))
    assert len(report["coef"]) == sum(column in report["selected_columns"] for column in columns)
