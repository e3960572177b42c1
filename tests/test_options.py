"""The shared options: their effect on every input format, validation and documentation."""

import inspect
import re
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import MultiTaskElasticNet

import spectre
from spectre.inputs.options import Options, Settings
from tests.oracle import assert_optimal, assert_path_optimal, load_dataset, make_regression

FUNCTIONS = [spectre.fit, spectre.fit_path, spectre.cross_validate, spectre.stability_selection]
CONVERTERS = {
    "row-major": np.ascontiguousarray,
    "float32 column-major": lambda X: np.asfortranarray(X, np.float32),
    "sparse": scipy.sparse.csr_array,
    "tensor": torch.tensor,
    "table": pd.DataFrame,
}


def make_option_sets(row_count, feature_count):
    """Return named combinations of options for data of this shape."""
    factor = np.r_[0, 2, np.inf, 0.3, 0, np.ones(feature_count - 5)]
    lower = np.resize([-0.1, 0, -np.inf], feature_count)
    upper = np.resize([0.2, np.inf, 0.5, 0], feature_count)
    combinations = {
        "standardize": {"standardize": True},
        "standardize, no intercept": {"standardize": True, "intercept": False},
        "factors": {"penalty_factor": factor},
        "positive": {"lower": 0},
        "bounds": {"lower": lower, "upper": upper},
        "joint": {"joint": True},
        "joint, factors": {"joint": True, "penalty_factor": factor},
    }
    common_options = {
        "weights": np.arange(row_count) % 3,
        "standardize": True,
        "penalty_factor": factor,
    }
    combinations["all but joint"] = common_options | combinations["bounds"]
    return combinations | {"all": combinations["all but joint"] | {"joint": True}}


def make_problem(shape, output_count=2):
    """Return data with one constant feature, and values that are exact in float32."""
    X, y = make_regression(*shape, output_count)
    X[:, 6] = 4.0
    return X.astype(np.float32).astype(float), y


@pytest.mark.parametrize("name", make_option_sets(1, 5))
@pytest.mark.parametrize("input_format", CONVERTERS)
@pytest.mark.parametrize("shape", [(60, 9), (24, 160)])
def test_fit_and_path_are_optimal_for_every_input_format_and_option(shape, input_format, name):
    X, y = make_problem(shape)
    options = make_option_sets(*shape)[name]
    for l1_ratio in (0, 0.05, 1):
        path = spectre.fit_path(CONVERTERS[input_format](X), y, 7, l1_ratio=l1_ratio, **options)
        assert_path_optimal(path, X, y, **options)
        fit = spectre.fit(
            CONVERTERS[input_format](X), y, float(path.alphas[4]), l1_ratio=l1_ratio, **options
        )
        assert_optimal(fit, X, y, tol=1e-10, **options)


@pytest.mark.parametrize("name", make_option_sets(1, 5))
def test_fit_path_is_optimal_on_batches_with_many_outputs(name):
    X, y = make_problem((300, 12), 9)
    options = make_option_sets(300, 12)[name]
    weights = options.get("weights", np.ones(300))
    row_slices = [slice(start, start + 64) for start in range(0, 300, 64)]
    batches = [(X[rows], weights[rows], y[rows]) for rows in row_slices]
    path = spectre.fit_path(batches, alphas=9, **options | {"weights": None})
    assert_path_optimal(path, X, y, **options)


@pytest.mark.parametrize("name", make_option_sets(1, 5))
@pytest.mark.parametrize("shape", [(60, 9), (24, 160)])
def test_cross_validate_applies_options_within_each_training_set(shape, name):
    X, y = make_problem(shape)
    options = make_option_sets(*shape)[name]
    options |= {"l1_ratio": 0.7, "relax": 0.4, "tol": 1e-13}
    alphas, fold_ids = [1, 0.5, 0.2], np.arange(len(y)) % 4
    weights = options.get("weights", np.ones(len(y)))
    cv = spectre.cross_validate(X, y, alphas, folds=fold_ids, **options)
    expected_errors = np.zeros(3)
    for fold in range(4):
        is_train = fold_ids != fold
        train_options = options | {"weights": weights[is_train]}
        path = spectre.fit_path(X[is_train], y[is_train], alphas, **train_options)
        row_errors = ((path.predict(X[~is_train]) - y[~is_train]) ** 2).sum(2)
        expected_errors += row_errors @ weights[~is_train] / weights.sum()
    assert_allclose(cv.mean_error, expected_errors, rtol=1e-6)


def test_standardize_matches_the_fit_on_scaled_features():
    X, y = make_regression()
    X *= 10.0 ** np.arange(-8, 8, 2)
    fit = spectre.fit(X, y, 0.2, standardize=True)
    scaled = spectre.fit(X / X.std(0), y, 0.2)
    assert_allclose(fit.coef * X.std(0), scaled.coef, rtol=1e-9)


@pytest.mark.parametrize("X", [np.ones((5, 3)), np.array([[1.0, 2.0]])])
@pytest.mark.parametrize("intercept", [True, False])
def test_standardize_excludes_constant_features(X, intercept):
    for alpha in (0, 0.1):
        fit = spectre.fit(X, np.arange(len(X)) + 1, alpha, standardize=True, intercept=intercept)
        assert fit.converged
        assert not fit.coef.any()


def test_standardize_treats_integer_weights_as_repeated_rows():
    X, y = make_regression()
    weights = np.arange(60) % 4
    path = spectre.fit_path(X, y, 9, weights=weights, standardize=True, tol=1e-13)
    expected = spectre.fit_path(
        X.repeat(weights, 0), y.repeat(weights), 9, standardize=True, tol=1e-13
    )
    assert_allclose(path.alphas, expected.alphas)
    assert_allclose(path.coef, expected.coef, atol=1e-7)


@pytest.mark.parametrize("input_format", ["row-major", "sparse"])
@pytest.mark.parametrize("options", [{}, {"lower": 0}, {"joint": True}])
def test_default_grid_starts_where_the_first_penalized_feature_enters(input_format, options):
    X, y = make_regression(40, 150, 2)
    options = options | {"penalty_factor": np.r_[0, 0, 0, np.ones(147)], "l1_ratio": 1}
    path = spectre.fit_path(CONVERTERS[input_format](X), y, **options)
    assert set(path[0].support) <= {0, 1, 2}
    assert spectre.fit(X, y, path.alphas[0] * (1 - 1e-6), **options).support.max() > 2


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_dependent_unpenalized_features_get_the_min_norm_solution(l1_ratio):
    X, y = make_regression()
    X[:, 1] = 2 * X[:, 0]
    options = {"penalty_factor": [0, 0] + [1] * 6}
    fit = spectre.fit(X, y, 0.1, l1_ratio=l1_ratio, **options)
    assert_optimal(fit, X, y, **options)
    assert fit.coef[1] == pytest.approx(2 * fit.coef[0])


def test_wide_ridge_with_unpenalized_and_bounded_features_needs_no_full_gram():
    X, y = make_regression(30, 200_000)
    options = {
        "penalty_factor": np.r_[0, 0, np.ones(199_998)],
        "lower": np.r_[[-np.inf] * 9, [0] * 199_991],
    }
    assert_optimal(spectre.fit(X, y, 10, l1_ratio=0, **options), X, y, **options)


def test_bounded_least_squares_matches_scipy():
    X, y = make_regression()
    expected = scipy.optimize.lsq_linear(X, y, (-0.2, 0.6), "bvls").x
    fit = spectre.fit(X, y, 0, lower=-0.2, upper=0.6, intercept=False)
    assert_allclose(fit.coef, expected, atol=1e-10)
    assert fit.converged


def test_min_norm_solution_is_returned_for_bounded_least_squares():
    feature = np.arange(5.0)
    fit = spectre.fit(np.c_[feature, feature, feature], 3 * feature, 0, upper=[0.5, 9, 9])
    assert_allclose(fit.coef, [0.5, 1.25, 1.25])


def test_joint_matches_multi_task_elastic_net():
    X, y = make_regression(50, 30, 3)
    expected = MultiTaskElasticNet(0.4, l1_ratio=0.8, tol=1e-14, max_iter=10**5).fit(X, y).coef_
    fit = spectre.fit(X, y, 0.4, l1_ratio=0.8, joint=True)
    assert_allclose(fit.coef, expected, atol=1e-9)
    assert np.array_equal(fit.coef == 0, expected == 0)


@pytest.mark.parametrize("options", [{}, {"lower": 0}, {"penalty_factor": np.arange(600) > 1}])
@pytest.mark.parametrize("input_format", ["row-major", "sparse"])
def test_joint_is_optimal_with_a_support_much_larger_than_the_row_count(input_format, options):
    rng = np.random.default_rng(0)
    options = options | {"joint": True}
    X, y = rng.standard_normal((40, 600)), rng.standard_normal((40, 9))
    path = spectre.fit_path(CONVERTERS[input_format](X), y, 20, l1_ratio=0.9, **options)
    assert len(path[-1].support) > 128
    assert_path_optimal(path, X, y, **options)
    fit = spectre.fit(CONVERTERS[input_format](X), y, path.alphas[10], l1_ratio=1, **options)
    assert_optimal(fit, X, y, tol=1e-10, **options)


@pytest.mark.parametrize("options", [{}, {"lower": 0}])
def test_joint_is_optimal_on_nearly_collinear_spectra(options):
    X, y = load_dataset("cookie")
    options = options | {"joint": True, "standardize": True}
    assert_path_optimal(spectre.fit_path(X, y, 30, l1_ratio=1, **options), X, y, **options)


@pytest.mark.parametrize("shape", [(60, 9), (20, 300)])
@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("l1_ratio", [0.02, 0.5, 1])
def test_relax_interpolates_toward_min_norm_least_squares(shape, joint, l1_ratio):
    X, y = make_regression(*shape, 2)
    X[:, 1] = 3 * X[:, 0]
    unrelaxed = spectre.fit_path(X, y, 12, l1_ratio=l1_ratio, joint=joint)
    path = spectre.fit_path(X, y, 12, l1_ratio=l1_ratio, joint=joint, relax=0.25)
    assert np.array_equal([path.gap, path.objective], [unrelaxed.gap, unrelaxed.objective])
    for fit, penalized_coef in zip(path, unrelaxed.coef, strict=True):
        for output, is_selected in enumerate(penalized_coef != 0):
            target = y[:, output] - y[:, output].mean()
            refit = np.linalg.lstsq((X - X.mean(0))[:, is_selected], target, 1e-12)[0]
            expected = 0.75 * penalized_coef[output, is_selected] + 0.25 * refit
            assert_allclose(fit.coef[output, is_selected], expected, atol=1e-8)
            assert not fit.coef[output, ~is_selected].any()
        assert_allclose(fit.predict(X).mean(0), y.mean(0))


def test_relax_satisfies_the_bounds():
    X, y = make_regression()
    options = {"l1_ratio": 1, "lower": -0.2, "upper": 0.6, "intercept": False}
    support = spectre.fit(X, y, 0.3, **options).support
    expected = scipy.optimize.lsq_linear(X[:, support], y, (-0.2, 0.6), "bvls").x
    assert_allclose(spectre.fit(X, y, 0.3, relax=1, **options).coef[support], expected, atol=1e-10)


def test_cross_validate_selects_the_relax_with_the_lowest_error():
    X, y = make_regression(60, 80)
    results = {
        relax: spectre.cross_validate(X, y, l1_ratio=1, relax=relax) for relax in (0, 0.5, 1)
    }
    cv = spectre.cross_validate(X, y, l1_ratio=1, relax=[0, 0.5, 1])
    expected_relax = min(results, key=lambda relax: results[relax].mean_error.min())
    assert cv.relax == cv.best.relax == expected_relax
    assert_allclose(cv.best.coef, results[cv.relax].best.coef)
    assert_allclose(cv.predictions, results[cv.relax].predictions)


@pytest.mark.parametrize("shape", [(200, 30, None), (40, 300, None), (200, 30, 6), (40, 300, 3)])
@pytest.mark.parametrize("joint", [False, True])
def test_max_features_truncates_the_path(shape, joint):
    X, y = make_regression(*shape)
    options = {"l1_ratio": 0.9, "joint": joint, "tol": 1e-12}
    full_path = spectre.fit_path(X, y, **options)
    expected_length = [len(fit.support) > 12 for fit in full_path].index(True)
    path = spectre.fit_path(X, y, max_features=12, **options)
    assert_allclose(path.coef, full_path.coef[:expected_length], atol=1e-5)
    ascending_path = spectre.fit_path(X, y, full_path.alphas[::-1], max_features=12, **options)
    assert np.array_equal(ascending_path.alphas, path.alphas[::-1])
    cv = spectre.cross_validate(X, y, max_features=12, **options)
    assert_allclose(cv.alphas, path.alphas)
    assert all(len(fold_path) == expected_length for fold_path in cv.fold_paths)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"penalty_factor": [1, -1] + [1] * 6}, ValueError, r"use 0 for.*factor\[1\] is -1"),
        ({"penalty_factor": np.nan}, ValueError, "penalty_factor must not be negative or NaN"),
        ({"penalty_factor": [1, 2]}, ValueError, "2 values, but X has 8 columns"),
        ({"penalty_factor": {"age": 0}}, ValueError, "not a table"),
        ({"lower": 0.1}, ValueError, "lower must be at most 0"),
        ({"upper": [1] * 7 + [-2]}, ValueError, r"at least 0.*upper\[7\] is -2"),
        ({"lower": np.zeros((2, 8))}, ValueError, "one for each column"),
        ({"relax": 2}, ValueError, "relax must be between"),
        ({"joint": "yes"}, TypeError, "joint must be True or False"),
        ({"max_features": 2.5}, TypeError, "max_features must be a whole number"),
        ({"standardise": True}, TypeError, "Did you mean 'standardize'"),
    ],
)
def test_functions_reject_invalid_options(function, options, error, message):
    with pytest.raises(error, match=message):
        function(*make_regression(), **options)


@pytest.mark.parametrize(
    ("function", "name", "expected"),
    [
        (spectre.fit, "alphas", "alpha"),
        (spectre.fit, "lambda", "alpha"),
        (spectre.fit, "sample_weight", "weights"),
        (spectre.fit, "l1ratio", "l1_ratio"),
        (spectre.fit_path, "alpha", "alphas"),
        (spectre.fit_path, "lambda", "alphas"),
        (spectre.fit_path, "n_alphas", "alphas"),
        (spectre.fit_path, "fit_intercept", "intercept"),
        (spectre.cross_validate, "alpha", "alphas"),
        (spectre.cross_validate, "cv", "folds"),
        (spectre.cross_validate, "nfolds", "folds"),
        (spectre.cross_validate, "random_state", "seed"),
        (spectre.stability_selection, "random_state", "seed"),
        (spectre.stability_selection, "n_subsamples", "subsamples"),
    ],
)
def test_unknown_option_suggests_a_parameter_of_the_function(function, name, expected):
    with pytest.raises(TypeError, match=f"Unknown option '{name}'. Did you mean '{expected}'"):
        function(*make_regression(), **{name: 5})


def test_max_iter_is_not_mistaken_for_max_features():
    with pytest.raises(TypeError, match="No iteration limit exists; tol sets accuracy"):
        spectre.fit_path(*make_regression(), max_iter=10)


def test_unknown_option_does_not_suggest_a_parameter_of_another_function():
    with pytest.raises(TypeError, match=r"Unknown option 'cv'.*alpha, l1_ratio, start") as error:
        spectre.fit(*make_regression(), cv=5)
    assert "folds" not in str(error.value)


def test_functions_name_the_conflicting_options():
    X, y = make_regression(output_count=2)
    with pytest.raises(ValueError, match="max_features=1"):
        spectre.fit(X, y, 0.01, max_features=1)
    with pytest.raises(ValueError, match="max_features=3"):
        spectre.cross_validate(X, y, l1_ratio=0, max_features=3)
    with pytest.raises(ValueError, match=r"joint.*per_output"):
        spectre.cross_validate(X, y, joint=True, per_output=True)
    with pytest.raises(TypeError, match="relax"):
        spectre.fit_path(X, y, relax=[0, 1])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_signature_and_docstring_contain_every_option(function):
    names = [field.name for field in fields(Settings)]
    assert names == list(Options.__annotations__)
    assert set(names) <= inspect.signature(function).parameters.keys()
    assert all(name in function.__doc__ for name in names)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_parameters_section_lists_every_parameter_with_the_default_of_each_option(function):
    section = function.__doc__.partition("\nParameters\n")[2].partition("\nReturns\n")[0]
    entries = dict(re.findall(r"^(\w+) : (.*)", section, re.MULTILINE))
    parameters = inspect.signature(function).parameters
    assert list(entries) == list(parameters)
    for name in Options.__annotations__:
        assert entries[name].endswith(f"default={parameters[name].default!r}")


@pytest.mark.parametrize("function", FUNCTIONS)
def test_progress_bar_appears_if_forced_or_on_a_terminal(function, capsys, monkeypatch):
    X, y = make_regression()
    function(X, y, progress=True)
    assert "100%" in capsys.readouterr().err
    monkeypatch.setattr("spectre.runtime.progress._DELAY_SECONDS", 0.0)
    function(X, y)
    assert not capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    function(X, y, progress=False)
    assert not capsys.readouterr().err
    function(X, y)
    assert "100%" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::spectre.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(40))
def test_fit_has_min_norm_with_more_collinear_unpenalized_features_than_unique_rows(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(2, 14)
    X, y = rng.standard_t(3, (row_count, 200)), rng.standard_normal(row_count)
    X, row_indices = X[:, :1] + 1e-3 * X, np.arange(row_count).repeat(3)
    factor, intercept = 1.0 * (np.arange(200) > row_count + 3), bool(seed % 2)
    fit = spectre.fit(
        X[row_indices], y[row_indices], 0.1, penalty_factor=factor, intercept=intercept
    )
    X_unpenalized = (X - intercept * X.mean(axis=0))[:, factor == 0]
    min_norm_coef = np.linalg.lstsq(X_unpenalized, y - intercept * y.mean(), rcond=1e-11)[0]
    expected = np.pad(min_norm_coef, (0, 196 - row_count))
    assert_allclose(fit.coef, expected, atol=1e-5 * abs(min_norm_coef).max())
