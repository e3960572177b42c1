"""`feature_groups` in its forms, and in results, selection, modules, estimators and gradients."""

import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from torch import nn

import spectre
import spectre.sklearn
from spectre.parametric import ElasticGLM, ElasticLinear
from tests.groups.oracle import assert_optimal, evaluate_fit, make_problem
from tests.parametric.factories import build_loader, build_trainer
from tests.test_autograd import assert_gradcheck, make_leaf

X, Y, LABELS = make_problem("gaussian")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RNG.normal(size=90),
        "city": RNG.choice(["Bern", "Oslo", "Rome"], 90),
        "age2": RNG.normal(size=90),
        "shape": RNG.choice(["flat", "round"], 90),
    }
)
TARGET = TABLE["age"] + 2.0 * (TABLE["city"] == "Oslo") + 0.1 * RNG.normal(size=90)


def create_axes():
    return Figure().subplots()


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.tolist(),
        LABELS * 1.5,
        torch.tensor(LABELS),
        pd.Series(LABELS),
        pl.Series(LABELS),
        pd.Categorical(np.array(list("wxyz"))[LABELS]),
        tuple(np.array(list("wxyz"))[LABELS]),
        {label: np.flatnonzero(label == LABELS) for label in range(4)},
    ],
)
def test_labels_of_any_type_give_the_same_fit(labels):
    expected = spectre.fit(X, Y, 0.3, feature_groups=LABELS)
    assert_allclose(spectre.fit(X, Y, 0.3, feature_groups=labels).coef, expected.coef, atol=1e-12)


@pytest.mark.parametrize("convert", [pd.DataFrame, lambda table: pl.DataFrame(dict(table))])
@pytest.mark.parametrize(
    ("groups", "labels", "expected"),
    [
        ("columns", "abbbcdd", ["age", "city"]),
        ({"years": ["age2", "age"], 7: "city"}, "abbbacd", ["years", 7]),
        ({"north": ["city=Bern", "city=Oslo"]}, "abbcdef", ["age", "north"]),
        (pd.Series({"city": "c", "age2": "a", "age": "a"}), "abbbacd", ["a", "c"]),
    ],
)
def test_columns_of_a_table_are_grouped_by_name(convert, groups, labels, expected):
    fit = spectre.fit(convert(TABLE), TARGET, 0.15, l1_ratio=1, feature_groups=groups)
    dummies = pd.get_dummies(TABLE, prefix_sep="=", dtype=float)[list(fit.feature_names)]
    assert_optimal(fit, dummies.to_numpy(), TARGET.to_numpy(), feature_groups=list(labels))
    assert fit.selected_groups == expected


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X, {"feature_groups": list("aab")}, "3 labels, but X has 12 features.* group 'b'"),
        (X, {"feature_groups": [0] * 12 + [5]}, "13 labels, but X has 12 features.* group 5"),
        (X, {"feature_groups": []}, "0 labels"),
        (TABLE, {"feature_groups": list("abac")}, "4 labels, but X has 7 .* dict"),
        (TABLE, {"feature_groups": {"a": ["age"], "b": ["age"]}}, "'age' is in two .* 'a' and 'b'"),
        (TABLE, {"feature_groups": {"a": ["city"], "b": ["city=Rome"]}}, "two .* 'a' and 'b'"),
        (TABLE, {"feature_groups": {"a": ["citty"]}}, "group 'a' .* 'citty'.* 'city'"),
        (TABLE, {"feature_groups": {"a": []}}, "'a' of feature_groups has no columns"),
        (TABLE, {"feature_groups": {"age": ["age2"]}}, "'age' .* name of a column"),
        (X, {"feature_groups": {"a": [0, 12]}}, "group 'a' .* indices are 0 to 11"),
        (X, {"feature_groups": "columns"}, "needs a table"),
        (TABLE, {"feature_groups": "column"}, "or 'columns', not 'column'"),
        (X, {"feature_groups": 3}, "one label for each feature"),
        (X, {"feature_groups": [[0, 1], [2, 3]]}, "label must be text or a number"),
        (X, {"feature_groups": [None] * 12}, "label must be text or a number"),
        (X, {"feature_groups": [np.nan] * 12}, "label nan"),
        (X, {"within_group_ratio": 1.5}, "within_group_ratio"),
        (
            TABLE,
            {"feature_groups": "columns", "penalty_factor": {"city=Rome": 2}},
            "same within a group, but the group 'city' has 1.0 and 2.0",
        ),
    ],
)
def test_invalid_groups_are_rejected_with_the_cause(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        spectre.fit(data, Y, **options)


def test_without_groups_each_feature_is_its_own():
    fit = spectre.fit(TABLE, TARGET, 0.1)
    assert fit.selected_groups == fit.selected_features != []


def test_saved_fit_keeps_its_groups(tmp_path):
    fit = spectre.fit(TABLE, TARGET, 0.2, feature_groups={"years": ["age2", "age"], 7: "city"})
    fit.save(tmp_path / "model")
    loaded = spectre.load(tmp_path / "model")
    assert loaded.selected_groups == ["years", 7]
    assert repr(loaded) == repr(fit)
    assert "5 of 7 features selected in 2 of 4 groups" in repr(loaded)
    assert_array_equal(loaded.predict(TABLE), fit.predict(TABLE))

    with (
        zipfile.ZipFile(tmp_path / "model") as source,
        zipfile.ZipFile(tmp_path / "bad", "w") as out,
    ):
        for name in source.namelist():
            out.writestr(name, source.read(name).replace(b'"years",', b""))
    with pytest.raises(ValueError, match="groups do not match"):
        spectre.load(tmp_path / "bad")


def test_plots_show_the_norm_of_each_group():
    path = spectre.fit_path(TABLE, TARGET, [0.5, 0.2], feature_groups="columns")
    effects = path[1].to_frame().set_index("feature")["effect"]
    columns = effects.index.str.partition("=").get_level_values(0)
    expected = ((effects**2).groupby(columns).sum() ** 0.5).to_dict()
    ax = path[1].plot(create_axes())
    labels = [label.get_text() for label in ax.get_yticklabels()]
    widths = [bar.get_width() for bar in ax.patches]
    assert dict(zip(labels, widths, strict=True)) == pytest.approx(expected)
    ax = path.plot(create_axes())
    assert {text.get_text(): text.xy[1] for text in ax.texts} == pytest.approx(expected)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_cross_validation_matches_separate_fits(family):
    X, y, labels = make_problem(family)
    options = {"family": family, "feature_groups": labels, "standardize": True, "l1_ratio": 0.9}
    folds = np.arange(90) % 3
    cv = spectre.cross_validate(X, y, 8, folds=folds, scoring="mse", tol=1e-12, **options)
    errors = np.zeros(len(cv.alphas))
    for is_test in np.eye(3, dtype=bool)[:, folds]:
        path = spectre.fit_path(X[~is_test], y[~is_test], cv.alphas, tol=1e-12, **options)
        means = (
            path.predict_proba(X[is_test])[..., 1]
            if path.classes is not None
            else path.predict(X[is_test])
        )
        errors += ((means - y[is_test]) ** 2).mean(axis=1) / 3
    assert_allclose(cv.mean_error, errors, rtol=1e-5)
    assert set(cv.path[-1].selected_groups) == set(labels)
    assert set(cv.best.selected_groups) == set(labels[cv.best.support])


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("ratio", [0.0, 1.0])
def test_stability_selection_counts_groups(family, ratio):
    rng = np.random.default_rng(0)
    X, labels = rng.normal(size=(200, 120)), np.arange(120) % 30
    y = X[:, labels == 4].sum(axis=1) - X[:, labels == 9].sum(axis=1) + rng.normal(size=200)
    stability = spectre.stability_selection(
        X,
        y if family == "gaussian" else y > 0,
        30,
        family=family,
        subsamples=12,
        feature_groups=labels,
        within_group_ratio=ratio,
        penalty_factor=1.0 * (labels != 0),
    )
    assert stability.max_features == 4  # √(0.8 × 29)
    assert stability.threshold == pytest.approx((1 + 16 / 29) / 2)
    assert_array_equal(stability.frequency, stability.frequency[labels])
    assert stability.frequency[1:30].sum() == pytest.approx(4)
    assert stability.selected_groups == [0, 4, 9]
    assert "3 of 30 groups selected" in repr(stability)
    assert stability.plot(create_axes()).get_yticklabels()[1].get_text() == "4"


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("family", ["gaussian", "multinomial"])
def test_module_minimizes_its_loss_and_keeps_groups_in_a_checkpoint(family, joint, tmp_path):
    X, y, labels = make_problem(family, output_count=3)
    options = {"feature_groups": labels, "within_group_ratio": 0.3, "joint": joint}
    options |= {"standardize": True, "penalty_factor": labels / 2}
    module_class = ElasticLinear if family == "gaussian" else ElasticGLM
    if family != "gaussian":
        options["family"] = family
    module = module_class(model=nn.Linear(12, 3, dtype=torch.float64), alpha=0.1, **options)
    build_trainer(enable_checkpointing=False).fit(module, build_loader(X, y))
    expected = spectre.fit(X, y, 0.1, **options)
    assert_allclose(module.weight.detach().cpu(), expected.coef, atol=1e-8)
    loss = module.loss(X, target=y)
    assert loss.item() == pytest.approx(evaluate_fit(expected, X, y, **options)[0])
    module.zero_grad()
    loss.backward()
    assert module.weight.grad.isfinite().all()
    assert module.weight.grad[module.weight != 0].abs().max() < 1e-7

    module.save_checkpoint(tmp_path / "model.ckpt")
    loaded = module_class.load_from_checkpoint(tmp_path / "model.ckpt")
    assert loaded.gap == module.gap is not None
    assert loaded.loss(X, target=y) == loss
    assert (
        module_class.load_from_checkpoint(tmp_path / "model.ckpt", feature_groups=None).gap is None
    )


def test_gap_of_a_float32_module_bounds_its_rounding_error():
    module = ElasticLinear(model=nn.Linear(12, 1), alpha=0.3, feature_groups=LABELS).fit(X, Y)
    best, gap = spectre.fit(X, Y, 0.3, feature_groups=LABELS), module.gap
    assert -1e-14 <= module.double().loss(X, target=Y).item() - best.objective <= gap < 1e-9
    result = module.fit_cv(X, Y, alphas=5)
    assert_optimal(result.best, X, Y, 1e-2, feature_groups=LABELS)


@pytest.mark.parametrize(
    ("estimator", "family"),
    [
        (spectre.sklearn.Lasso(0.1), "gaussian"),
        (spectre.sklearn.LassoCV(alphas=[0.1]), "gaussian"),
        (spectre.sklearn.PoissonRegressor(alpha=0.1, l1_ratio=1), "poisson"),
        (spectre.sklearn.LogisticRegression(alpha=9.0, l1_ratio=1), "binomial"),
    ],
)
def test_estimators_accept_groups_by_name(estimator, family):
    X, y, labels = make_problem(family)
    table = pd.DataFrame(X).add_prefix("column ")
    groups = {label: list(table.columns[labels == label]) for label in range(4)}
    estimator = clone(estimator.set_params(feature_groups=groups, within_group_ratio=0.2))
    options = {"family": family, "feature_groups": labels, "within_group_ratio": 0.2}
    expected = spectre.fit(X, y, 0.1, l1_ratio=1, **options)
    assert_allclose(estimator.fit(table, y).coef_.ravel(), expected.coef, atol=1e-8)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"standardize": True},
        {"joint": True, "standardize": True},
        {"relax": 0.5, "lower": -0.2, "upper": 0.3},
    ],
)
@pytest.mark.parametrize("ratio", [None, 0.4])
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("gaussian", (30, 12, 2)),
        ("gaussian", (8, 36, 1)),
        ("poisson", (40, 12, 2)),
        ("multinomial", (60, 12, 3)),
    ],
)
def test_gradients_match_finite_differences(family, shape, ratio, options):
    X, y, labels = make_problem(family, *shape)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(X))
    variables = {"X": X, "weights": weights, "alpha": 0.1, "l1_ratio": 0.9, "penalty_factor": 1.2}
    if ratio:
        variables["within_group_ratio"] = ratio
    assert_gradcheck(variables, y=y, family=family, feature_groups=labels, **options)


def test_gradient_of_penalty_factors_is_equal_within_a_group():
    factors = make_leaf([0.5, 1.0, 2.0, 1.5])
    options = {"feature_groups": LABELS, "within_group_ratio": 0.5}

    def compute_coef(values):
        return spectre.fit(X, Y, 0.3, penalty_factor=values, **options).coef

    assert torch.autograd.gradcheck(lambda values: compute_coef(values[LABELS]), factors)
    per_feature = make_leaf(factors.detach().numpy()[LABELS])
    compute_coef(per_feature).sum().backward()
    assert len(per_feature.grad.unique()) == 4
