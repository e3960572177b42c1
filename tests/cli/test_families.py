"""The command line with the other families, against the Python functions."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import spectre
from spectre.cli.main import main
from tests.families.oracle import make_family_problem


def write_table(X, **columns):
    pd.DataFrame(X, columns=list("abcdefg")).assign(**columns).to_csv("t.csv", index=False)


@pytest.mark.parametrize(
    ("family", "classes", "flags"),
    [
        ("binomial", ["bad", "good"], ""),
        ("binomial", [False, True], ""),
        ("binomial", [1, 2], "--family binomial"),
        ("multinomial", ["=cmd()", "b", "c"], ""),
        ("multinomial", [10, 20, 30], "--categorical y"),
    ],
)
def test_classifier_writes_probabilities_before_label(run_cli, family, classes, flags):
    X, indices = make_family_problem(family)
    write_table(X, y=np.array(classes)[indices.astype(int)])
    report = json.loads(run_cli(f"fit t.csv --target y --json --out m {flags}"))
    expected = spectre.cross_validate(X, indices, family=family, standardize=True)
    assert (report["family"], report["cv"]["error"]) == (
        family,
        pytest.approx(expected.mean_error.min()),
    )
    output = pd.read_csv(io.StringIO(run_cli("predict m t.csv")), dtype={"prediction": str})
    names = [str(label).lower() for label in classes]
    assert list(output) == [*(f"probability={name}" for name in names), "prediction"]
    assert_allclose(output.iloc[:, :-1], expected.best.predict_proba(X), atol=1e-6)
    labels = np.char.replace(names, "=", "'=")[expected.best.predict(X).astype(int)]
    assert output["prediction"].tolist() == labels.tolist()
    assert f"Family {family}, classes {', '.join(names)}" in run_cli(
        f"fit t.csv --target y --alpha 0.1 --plot p.png {flags}"
    )


def test_numeric_binary_target_stays_gaussian_with_note(capsys):
    X, y = make_family_problem("binomial")
    write_table(X, y=y)
    main(["fit", "t.csv", "--target", "y", "--json"])
    output = capsys.readouterr()
    assert json.loads(output.out)["family"] == "gaussian"
    assert "--family binomial" in output.err


def test_offset_column_is_used_in_fit_and_predict(run_fit, run_predict, run_failing_cli):
    (X, y), offset = make_family_problem("tweedie"), np.linspace(-1, 1, 80)
    write_table(X, y=y, exposure=offset)
    run_fit("t.csv --family tweedie --tweedie-power 1.2 --offset exposure")
    fit = spectre.fit(X, y, 0, family="tweedie", tweedie_power=1.2, offset=offset)
    assert_allclose(run_predict("t.csv"), fit.predict(X, offset=offset))
    write_table(X)
    assert "Unknown offset column 'exposure'" in run_failing_cli("predict m t.csv")


def test_event_column_selects_cox(run_fit, run_predict):
    (X, y), strata = make_family_problem("cox"), np.array(["n", "s"])[np.arange(80) % 2]
    write_table(X, y=y[:, 0], died=y[:, 1] == 1, site=strata, entry=y[:, 0] - 5)
    run_fit("t.csv --event died --strata site --start entry --ties breslow")
    fit = spectre.fit(
        X, np.column_stack([y[:, 0] - 5, y]), 0, family="cox", strata=strata, ties="breslow"
    )
    assert_allclose(run_predict("t.csv"), fit.predict(X))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--target y --family gamma",
            "must be positive for --family gamma, but is not in data row 1",
        ),
        ("--target y --family cox", "needs --event"),
        ("--target y --strata a", "--strata belongs to a Cox model"),
        ("--target count --event y", "The event 'y' is not 0 or 1 in data row 3"),
        ("--target y --offset y", "both the target and the offset"),
        ("--target name", "too many for classes"),
        ("--target name --family poisson", "should hold numbers"),
    ],
)
def test_invalid_target_names_cause(run_failing_cli, flags, message):
    X, y = make_family_problem("multinomial")
    write_table(X, y=y, count=y + 1, name=[f"patient {index}" for index in range(80)])
    assert message in run_failing_cli(f"fit t.csv {flags}")
