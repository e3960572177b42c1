"""The cost estimates by which solvers are selected.

The unit is the time to stream one number from memory. Costs are counted and never timed, so the
same call always takes the same steps. A model reports the costs of its own passes.
"""

from spectre.linalg.gram import BLAS_SPEED
from spectre.runtime.jit import shared_kernel
from spectre.subproblem.base import QuadraticModel

# A kernel returns to Python after this cost, about 0.2 s, so that Ctrl-C is handled.
KERNEL_COST_LIMIT = 1e9
# The Python overhead of a working-set round, of a conjugate gradient step, and of a step that
# sets up a linear system.
_ROUND_OVERHEAD, _CG_STEP_OVERHEAD, _SYSTEM_OVERHEAD = 3e5, 2e5, 1e6
# The Newton steps, or the working-set rounds, that one alpha typically takes.
_TYPICAL_STEP_COUNT = 3.0
# The further working-set rounds for each further alpha of a path.
_ROUNDS_PER_ALPHA = 0.25
# The passes over the data that an iterative ridge fit typically takes.
_RIDGE_PASS_COUNT = 30
# The passes over its Gram block that Newton's method typically takes for one alpha.
_NEWTON_PASS_COUNT = 6
# A sweep reads Gram rows one at a time in random order, which is this much slower than streaming.
_SWEEP_SLOWDOWN = 1.5
# The cost of each coefficient in the update of a group.
_GROUP_ENTRY_COST = 100.0
# The sweeps that the lasso of a radial step typically takes.
_RADIAL_SWEEP_COUNT = 10


@shared_kernel
def estimate_remaining_steps(step_count: float, progress: float, log_error_ratio: float) -> float:
    """Extrapolate a linear rate: `step_count` steps reduced the log of the error by `progress`."""
    return log_error_ratio * step_count / max(progress, 1e-9)


@shared_kernel
def estimate_cholesky_cost(old_size: float, new_size: float) -> float:
    """Return the cost of growing a Cholesky factor from `old_size` to `new_size` rows."""
    return max(float(new_size) ** 3 - float(old_size) ** 3, 0.0) / 24.0


@shared_kernel
def estimate_sweep_cost(size: int, changed_count: int) -> float:
    """Return the cost of a sweep on a Gram block in which `changed_count` coefficients change."""
    return _SWEEP_SLOWDOWN * size * max(changed_count, 1)


@shared_kernel
def estimate_newton_cost(
    factor_size: int, support_size: int, violator_count: int, size: int, is_on_path: bool
) -> float:
    """Return the cost of active-set Newton on `size` features, from a factor of `factor_size`."""
    if is_on_path:
        # Few violators stay in the support, and the updated factor also serves later alphas.
        final_size = support_size + min(violator_count, support_size // 20 + 4)
        factor_cost = estimate_cholesky_cost(factor_size, support_size) / 8
        factor_cost += estimate_cholesky_cost(support_size, final_size)
    else:
        # About a tenth of the added features are removed again, at one triangular solve each.
        final_size = support_size + violator_count
        factor_cost = estimate_cholesky_cost(factor_size, final_size)
        factor_cost += 0.1 * abs(final_size - factor_size) * final_size * final_size
    return factor_cost + _TYPICAL_STEP_COUNT * final_size * (final_size + size)


def estimate_warm_newton_cost(support_size: float, size: int) -> float:
    """Return the cost of active-set Newton from the final support, without a factor."""
    step_cost = support_size * (support_size + size)
    return estimate_cholesky_cost(0, support_size) + _TYPICAL_STEP_COUNT * step_cost


def estimate_group_newton_cost(
    support_size: int, groups_per_feature: float, output_count: int, is_constrained: bool
) -> float:
    """Return the cost of Newton's method on the norms. A constraint separates the outputs."""
    solve_count = min(output_count * groups_per_feature, 1.0)
    step_cost = _SYSTEM_OVERHEAD + (0.5 + 2 * solve_count) * support_size**3 / BLAS_SPEED
    return _TYPICAL_STEP_COUNT * step_cost * (2 * output_count if is_constrained else 1)


def estimate_radial_step_cost(group_count: int) -> float:
    """Return the cost of a lasso in `group_count` variables from a good start, by either method."""
    descent_cost = _RADIAL_SWEEP_COUNT * estimate_sweep_cost(group_count, group_count)
    return _SYSTEM_OVERHEAD + min(estimate_warm_newton_cost(group_count, group_count), descent_cost)


def estimate_group_step_cost(
    product_cost: float, size: int, output_count: int, is_compiled: bool
) -> float:
    """Return the cost of a sweep over groups, or else of a proximal gradient step."""
    overhead = _GROUP_ENTRY_COST * size * output_count + (1.0 if is_compiled else _CG_STEP_OVERHEAD)
    return output_count * product_cost / (2 if output_count > 1 else 1) + overhead


def should_use_group_gram(size: int, column_cost: float, output_count: int) -> bool:
    """Return whether descent over groups is cheaper on a Gram block than on the columns."""
    return output_count * size * size <= output_count * column_cost + _CG_STEP_OVERHEAD


def estimate_gram_reuse_cost(size: int) -> float:
    """Return the cost of one more alpha on an existing Gram block and factor."""
    return _NEWTON_PASS_COUNT * size * size


def estimate_gram_solve_cost(model: QuadraticModel, size: int) -> float:
    """Return the cost of building and factoring a Gram block, and solving one alpha on it."""
    build_cost = model.estimate_gram_cost(size) + estimate_cholesky_cost(0, size)
    return _SYSTEM_OVERHEAD + build_cost + estimate_gram_reuse_cost(size)


def estimate_round_cost(model: QuadraticModel) -> float:
    """Return the cost of a working-set round: one pass for the Gram block, two to certify."""
    return 3 * model.matvec_cost + _ROUND_OVERHEAD


def estimate_working_set_cost(model: QuadraticModel, alpha_count: int) -> float:
    """Return the cost of all rounds of a path, which a precomputed Gram matrix would save."""
    round_count = _TYPICAL_STEP_COUNT + _ROUNDS_PER_ALPHA * (alpha_count - 1)
    return model.output_count * round_count * estimate_round_cost(model)


def estimate_eigendecomposition_cost(size: int) -> float:
    return 12 * estimate_cholesky_cost(0, size)


def estimate_iterative_ridge_cost(model: QuadraticModel) -> float:
    return _RIDGE_PASS_COUNT * model.matvec_cost + _SYSTEM_OVERHEAD


def estimate_break_even_cg_steps(model: QuadraticModel) -> float:
    """Return how many conjugate gradient steps cost as much as factoring the smaller system."""
    row_count, feature_count = model.statistics.row_count, model.feature_count
    uses_dual = row_count**2 <= model.matvec_cost and row_count < feature_count
    size = row_count if uses_dual else feature_count
    gram_cost = model.estimate_gram_cost(feature_count) * size / feature_count
    step_cost = 2 * model.matvec_cost + _CG_STEP_OVERHEAD
    return (gram_cost + estimate_cholesky_cost(0, size)) / step_cost
