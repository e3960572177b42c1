"""The device solver, with every family and penalty, against conditions from raw data."""

import warnings

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

import spectre
from spectre.inputs.options import Settings
from spectre.penalties import kernels
from spectre.solver.device import batch, fista, newton, problem, row_loss
from spectre.solver.device.penalty import BatchPenalty
from tests.device.fixtures import DeviceAudit
from tests.families.oracle import draw_target
from tests.families.test_random_problems import CASE_COUNT, FIRST_SEED, draw_case
from tests.groups.oracle import ALL_FAMILIES, assert_optimal, evaluate_fit, make_problem
from tests.groups.test_fitting import make_case
from tests.groups.test_random_problems import draw_groups
from tests.oracle import load_dataset, make_regression
from tests.recording import record_calls
from tests.test_options import make_option_sets

CASES_PER_TEST = 20


@pytest.mark.parametrize(
    "option_set", ["default", "standardize, no intercept", "all but joint", "all"]
)
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_each_penalty_is_solved_on_the_device(family, option_set, device, host_solves):
    for shape, convert, l1_ratio, ratio in (
        ((90, 12), np.asarray, 1, 1.0),
        ((90, 12), scipy.sparse.csr_array, 0.5, 0.4),
        ((40, 96), np.asarray, 1, 0.0),
    ):
        X, y, options = make_case(family, option_set, shape, ratio)
        if "penalty_factor" in options:  # Dependent unpenalized features are left to the host.
            labels = options["feature_groups"]
            options["penalty_factor"] = np.where(labels == 1, 0, 1 + labels % 3)
            options["weights"] = options["weights"] + (shape[0] < 50)
        if option_set == "all":
            options["offset"] = np.random.default_rng(0).normal(
                size=(len(X), 3 if family == "multinomial" else 1)
            )
        arguments = options | {"l1_ratio": l1_ratio}
        expected, count = spectre.fit(X, y, 0.1, tol=0, **arguments), host_solves()
        with DeviceAudit():
            path = spectre.fit_path(convert(X), y, [1, 0.2, 0.1], device=device, **arguments)
        assert host_solves() == count
        for fit in path:
            assert_optimal(fit, X, y, 1e-2, **options)
        assert -1e-11 <= path[2].objective - expected.objective <= path[2].gap + 1e-14


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_single_fit_has_the_hosts_coefficients_and_exact_zeros(family, device, host_solves):
    X, y, _ = make_problem(family)
    fit = spectre.fit(X, y, 0.08, family=family, device=device)
    assert not host_solves()
    expected = spectre.fit(X, y, 0.08, family=family)
    assert_allclose(fit.coef, expected.coef, atol=1e-10)
    assert_allclose(fit.intercept, expected.intercept, atol=1e-10)
    assert_array_equal(fit.coef == 0, expected.coef == 0)
    assert not np.signbit(fit.coef[fit.coef == 0]).any()
    assert (fit.coef == 0).any()


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_cox_model_with_late_entry_strata_and_weights(ties, device, host_solves):
    X, y, _ = make_problem("cox")
    rng = np.random.default_rng(0)
    y = np.column_stack([y[:, 0] - rng.choice([0.5, 3, 100], 90), y])
    options = {
        "family": "cox",
        "ties": ties,
        "strata": np.arange(90) % 3,
        "weights": rng.integers(3, size=90),
    }
    fit = spectre.fit(X, y, 0.03, device=device, **options)
    assert not host_solves()
    assert_optimal(fit, X, y, 1e-9, **options)
    curves = (
        each.predict_survival(X[:3], [1, 5], strata=[0, 1, 2])
        for each in (fit, spectre.fit(X, y, 0.03, **options))
    )
    assert_allclose(*curves, atol=1e-9)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_default_grid_matches_the_host(family, device):
    X, y, _ = make_problem(family)
    offset = np.random.default_rng(0).normal(size=(90, 3 if family == "multinomial" else 1))
    for l1_ratio in (0, 0.5):
        options = {"family": family, "offset": offset, "l1_ratio": l1_ratio}
        path = spectre.fit_path(X, y, 3, device=device, **options)
        assert_allclose(path.alphas, spectre.fit_path(X, y, 3, **options).alphas, rtol=1e-6)
        assert path[0].coef.any() == (l1_ratio == 0)


@pytest.mark.parametrize("shape", [(90, 12), (30, 1400)])
@pytest.mark.parametrize("family", ["gaussian", "multinomial", "cox"])
def test_folds_and_alphas_are_one_batch(family, shape, device, host_solves, monkeypatch):
    X, y, _ = make_problem(family, *shape)
    weights = 1 + np.arange(len(X)) % 2
    options = {"family": family, "folds": 3, "standardize": True, "weights": weights, "tol": 1e-10}
    batches = record_calls(monkeypatch, batch.BatchSolver, "solve_batch")
    with DeviceAudit():
        cv = spectre.cross_validate(X, y, [0.5, 0.3, 0.2], device=device, **options)
    assert not host_solves()
    assert [coef.shape[:2] for *_, coef in batches] == [(4, 3)]
    expected = spectre.cross_validate(X, y, [0.5, 0.3, 0.2], **options)
    assert_allclose(cv.mean_error, expected.mean_error, rtol=1e-4)
    assert_allclose(cv.predictions, expected.predictions, rtol=1e-3, atol=1e-4)


def test_overlapping_splits_get_their_own_gram_matrices(device):
    (X, y), rng = make_regression(90, 12), np.random.default_rng(0)
    options = {"folds": [np.split(rng.permutation(90), [60]) for _ in range(14)], "tol": 1e-12}
    cv = spectre.cross_validate(X + 100, y, 4, device=device, **options)
    assert_allclose(
        cv.mean_error, spectre.cross_validate(X + 100, y, 4, **options).mean_error, rtol=1e-5
    )


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_outputs_and_alphas_are_split_into_batches_that_fit(
    family, device, host_solves, monkeypatch
):
    monkeypatch.setattr(problem, "_MAX_BATCH_SIZE", 30)
    X, y, _ = make_problem(family, output_count=5)
    path = spectre.fit_path(X, y, [0.5, 0.2, 0.1], family=family, device=device)
    assert not host_solves()
    for fit in path:
        assert_optimal(fit, X, y, 1e-2, family=family)


def test_max_features_relax_and_alpha_zero_match_the_host(device):
    X, y, _ = make_problem("poisson")
    for arguments in ({"alphas": 40, "max_features": 5}, {"alphas": [0.2, 0.1, 0], "relax": 0.5}):
        path, expected = (
            spectre.fit_path(X, y, family="poisson", tol=1e-12, device=name, **arguments)
            for name in (device, None)
        )
        assert_allclose(path.coef, expected.coef, atol=1e-5)


def make_correlated(row_count, feature_count, correlation):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, feature_count)) * (1 - correlation) ** 0.5
    X += rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, feature_count))
    return X, X[:, :3] @ rng.normal(size=(3, 3)), rng


def test_newton_steps_finish_ill_conditioned_fits(device, host_solves, monkeypatch):
    X, signal, rng = make_correlated(200, 20, 1 - 1e-6)
    y = signal[:, 0] + rng.normal(size=200)
    steps = record_calls(monkeypatch, newton, "_solve_systems")
    fit = spectre.fit(X, y, 1e-7, device=device)
    assert steps
    assert not host_solves()
    assert_optimal(fit, X, y, 1e-9)


def test_host_finishes_what_the_device_leaves(device, host_solves, monkeypatch):
    monkeypatch.setattr(batch, "_MAX_STEPS", 10)
    monkeypatch.setattr(problem, "_SATURATING_WIDTH", 4)
    X, signal, rng = make_correlated(60, 30, 0.999)
    y = signal[:, :2] + rng.normal(size=(60, 2)) / 100
    path = spectre.fit_path(X, y, 8, l1_ratio=1, device=device)
    assert host_solves() == 1
    for fit in path:
        assert_optimal(fit, X, y, 1e-2)


@pytest.fixture
def spectra():
    """Load the data, or skip before `device` is set up and requires rows to be stored on it."""
    return load_dataset("gasoline")


def test_path_on_spectra_is_certified(spectra, device):
    X, y = spectra
    path = spectre.fit_path(X, y, 10, l1_ratio=1, standardize=True, device=device)
    assert_optimal(path[-1], X, y, 1e-2, standardize=True)


def test_metric_of_the_gram_matrix_saves_passes(device, host_solves, monkeypatch):
    X, signal, rng = make_correlated(600, 20, 0.95)
    y = draw_target("multinomial", signal / 2, rng)
    monkeypatch.setattr(batch, "_NEWTON_COST_FRACTION", 0.0)
    pass_counts = []
    for overhead in (np.inf, 1.0):
        monkeypatch.setattr(row_loss, "STEP_OVERHEAD", overhead)
        passes = record_calls(monkeypatch, row_loss.BatchRowLoss, "evaluate_coef")
        path = spectre.fit_path(X, y, [0.003, 0.002], family="multinomial", device=device)
        pass_counts.append(len(passes))
        assert_optimal(path[1], X, y, 1e-2, family="multinomial")
    assert not host_solves()
    assert pass_counts[1] < pass_counts[0] / 1.5


@pytest.mark.parametrize("family", ["gaussian", "multinomial"])
def test_solve_reads_only_scalars_indices_and_its_result(family, device, monkeypatch):
    X, y, _ = make_problem(family, 3000, 40)
    steps = record_calls(monkeypatch, fista, "take_step")
    with DeviceAudit() as audit:
        path = spectre.fit_path(X, y, 12, family=family, device=device)
    output_count = path.intercept[0].size
    result_size, statistics_size = 12 * (41 * output_count + 3), (2 + 2 * output_count) * 41
    assert audit.read_counts.total() <= 40 + len(steps)
    assert audit.element_count <= result_size + statistics_size + 41 + audit.read_counts.total()


@pytest.mark.parametrize("option_set", make_option_sets(1, 5))
@pytest.mark.parametrize("ratio", [0.0, 0.4, 1.0])
def test_tensor_penalty_matches_the_compiled_one(option_set, ratio):
    rng, (_, _, options) = np.random.default_rng(0), make_case("gaussian", option_set, ratio=ratio)
    settings = Settings.from_options(options).broadcast_to_features(12)
    norms = rng.uniform(0.5, 2, 12)
    penalty = settings.build_penalty(0.7, norms if settings.standardize else None, 12, 2)
    tensor_penalty = BatchPenalty.from_penalties([penalty], [norms**2], False, "cpu")
    linear = torch.tensor(2 * rng.normal(size=(1, 1, 2, 13)))
    curvatures = tensor_penalty.pool_curvatures(torch.ones_like(linear))
    coef = tensor_penalty.apply_prox(linear, curvatures)
    gradient, values = linear - curvatures * coef, coef[0, :, :, :-1].numpy()
    assert tensor_penalty.compute_value(coef).item() == pytest.approx(
        penalty.compute_value(values)[0]
    )

    def compute_terms(gradient):
        arrays = penalty.pack_kernel_arrays(norms**2, 0.0)
        host_gradient = gradient[0, :, :, :-1].numpy().copy()
        return penalty.compute_gap_terms(
            np.arange(12), values, host_gradient, np.ones(1), arrays, np.ones(2)
        )

    assert compute_terms(gradient).unscaled_gap.sum() < 1e-13  # The prox is optimal.
    gradient = gradient + torch.tensor(rng.normal(size=(2, 13))) * tensor_penalty.is_penalized
    gap = tensor_penalty.compute_gap(
        coef, gradient, kernels.GRADIENT_ROUNDOFF * tensor_penalty.column_norms
    )
    assert gap.unscaled_gap.item() == pytest.approx(compute_terms(gradient).unscaled_gap.sum())
    assert gap.dual_scale.item() <= compute_terms(gradient).dual_scale.min() + 1e-12


def check_case(seed, device):
    """Compare a random problem on the device with the host. Return whether it was certified."""
    X, y, options, rng = draw_case(seed)
    if options["family"] in ("gamma", "tweedie") and rng.random() < 0.8:
        options = {name: options[name] for name in options.keys() - {"tweedie_power"}}
        y, options["family"] = np.log1p(y), "gaussian"
    if rng.random() < 0.4:
        options = draw_groups(options, X.shape[1], rng)
    data = scipy.sparse.csr_array(X) if rng.random() < 0.3 else X
    arguments = options | {"l1_ratio": rng.choice([0, 0.5, 0.95, 1, 1])}
    try:
        max_alpha = spectre.fit_path(data, y, 1, device=device, **arguments).alphas[0]
    except ValueError as error:
        if "Separation" not in str(error):
            raise
        return True
    alphas = max_alpha * np.geomspace(1, 10 ** rng.uniform(-3, 0), rng.choice([2, 6]))
    tol = rng.choice([1e-1, 1e-3, 1e-6, 1e-6])
    path = spectre.fit_path(data, y, alphas, tol=tol, device=device, **arguments)
    fit = path[rng.integers(len(path))]
    best = spectre.fit(X, y, fit.alpha, tol=1e-10, **arguments)
    objective, best_objective = (evaluate_fit(each, X, y, **options)[0] for each in (fit, best))
    scale = 1 + (np.mean(y) if options["family"] in ("poisson", "tweedie") else 0)
    roundoff = 1e-12 * (scale + objective)
    assert objective - best_objective <= fit.gap + roundoff
    assert abs(fit.objective - objective) <= 1e-7 * objective + 1e3 * roundoff
    assert not fit.converged or fit.gap <= tol * objective + roundoff
    return path.converged.all()


@pytest.mark.parametrize("index", range(max(CASE_COUNT // CASES_PER_TEST, 3)))
def test_gap_bounds_true_error_on_random_problems(index, device):
    """`CASES=10000 pytest tests/device/test_solver.py -k random` is the long run."""
    uncertified_count = 0
    for seed in range(
        FIRST_SEED + index * CASES_PER_TEST, FIRST_SEED + (index + 1) * CASES_PER_TEST
    ):
        with warnings.catch_warnings(action="ignore", category=spectre.ConvergenceWarning):
            try:
                uncertified_count += not check_case(seed, device)
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
    assert uncertified_count <= (2 if CASE_COUNT else 0)
