"""A problem that an accelerator solves, in batches of alphas, outputs and folds."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
lazy import torch

from spectre.matrix.device_storage import copy_to_device, copy_to_host
from spectre.runtime.threads import split_range
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.device import newton
from spectre.solver.device.batch import BatchResult, BatchSolver, estimate_objective_roundoff
from spectre.solver.device.certificate import Accuracy
from spectre.solver.device.folds import FoldStack
from spectre.solver.device.loss import BatchLoss, Point, Tensor, append_intercept, find_support
from spectre.solver.device.penalty import BatchPenalty
from spectre.solver.problem import HostProblem, PenalizedProblem, compute_entry_weights
from spectre.solver.solution import SolutionBlock, truncate_path

# The outputs, over all folds and alphas, that saturate a GPU's matrix products. A batch has no more
# alphas than that needs, since a later batch starts from the last solution of the one before.
_SATURATING_WIDTH = 600
# The elements of one array of a batch, of which a solve holds about twenty.
_MAX_BATCH_SIZE = 2**24
# The alphas in a batch if `max_features` may end the path.
_MAX_LIMITED_LENGTH = 8


class DeviceProblem(PenalizedProblem):
    """Solves `host` on its model's device. `host` does the rest, and any fit left unsolved."""

    def __init__(self, host: HostProblem) -> None:
        super().__init__(host.model, host.family, host.penalty, host.max_features)
        self._host = host
        self._warm_coef: FloatArray | None = None
        self._prepared: tuple[FloatArray, list[SolutionBlock], FloatArray | None] | None = None
        """Alphas, the solved fits of their leading part, and the start for the others."""

    @staticmethod
    def _stack_problems(problems: list[DeviceProblem]) -> FoldStack:
        models = [problem._host.get_device_model() for problem in problems]
        return FoldStack(list(problems), models, problems[0]._host.fits_intercept)

    @cached_property
    def _null_gradient(self) -> tuple[FloatArray, float] | None:
        """`null_gradient_norms` and `curvature`, unless they are the host's to find."""
        if self.family.is_quadratic or len(self.penalty.unpenalized_indices):
            return None  # The host has the gradient already, or must test for separation.
        count, statistics = self.model.output_count, self.model.statistics
        loss, point = _solve_null(self._stack_problems([self]), slice(0, count))
        if not point.value.isfinite().all():
            return None
        scales = loss.measure_scales(point.coef)
        gradient = copy_to_host(point.negative_gradient[..., :-1]).reshape(count, -1)
        max_norms = scales.gradient_scale.amax().item() * np.sqrt(statistics.x_squared_norms)
        curvature = scales.total_curvature.sum().item() / count
        return compute_entry_weights(self.penalty, gradient, max_norms), curvature

    @property
    def null_gradient_norms(self) -> FloatArray:
        return self._null_gradient[0] if self._null_gradient else self._host.null_gradient_norms

    @property
    def curvature(self) -> float:
        if self.family.is_survival or not self._null_gradient:
            return self._host.curvature
        return self._null_gradient[1]

    def set_warm_start(self, coef: FloatArray) -> None:
        self._warm_coef = coef

    def relax_solutions(
        self, blocks: list[SolutionBlock], fractions: list[float]
    ) -> list[list[SolutionBlock]]:
        relaxed = self._host.relax_solutions(blocks, fractions)
        self.unrelaxed_count = self._host.unrelaxed_count
        return relaxed

    def compute_residual_gradient(self, coef: FloatArray) -> tuple[FloatArray, FloatArray]:
        return self._host.compute_residual_gradient(coef)

    def restrict_features(
        self, feature_indices: IndexArray, alpha_count: int
    ) -> tuple[PenalizedProblem, IndexArray]:
        return self._host.restrict_features(feature_indices, alpha_count)

    def solve_path(
        self, alphas: FloatArray, tol: float, refine_to_roundoff: bool
    ) -> list[SolutionBlock]:
        if self._prepared is None or not np.array_equal(self._prepared[0], alphas):
            solve_together([self], alphas, tol, refine_to_roundoff)
        assert self._prepared is not None
        (_, blocks, start), self._prepared = self._prepared, None
        count = max((block.index_slices[0].stop for block in blocks), default=0)
        if count == len(alphas) or (
            blocks and truncate_path(blocks, count, self.max_features)[1] < count
        ):
            return blocks
        if start is not None:
            self._host.set_warm_start(start)
        return blocks + [
            block._replace(first_alpha_index=block.first_alpha_index + count)
            for block in self._host.solve_path(alphas[count:], tol, refine_to_roundoff)
        ]


def solve_together(
    problems: list[DeviceProblem], alphas: FloatArray, tol: float, refine_to_roundoff: bool
) -> None:
    """Solve folds of one dataset as one batch, for their next `solve_path` at `alphas`."""
    for problem in problems:
        problem.check_path_memory(len(alphas))
        problem._prepared = alphas, [], problem._warm_coef
    problems = [problem for problem in problems if problem._host.supports_device(len(alphas))]
    if not problems or not alphas[0]:
        return
    stack, host = DeviceProblem._stack_problems(problems), problems[0]._host
    accuracy = Accuracy(tol, tol == 0 or (refine_to_roundoff and host.refines_single_fit))
    starts = [problem._warm_coef for problem in problems]
    output_count, results = host.model.output_count, [_FoldResult(problem) for problem in problems]
    part_count = 1 if stack.is_coupled else output_count * stack.task_size // _MAX_BATCH_SIZE + 1
    for outputs in split_range(output_count, part_count):
        batches = _solve_batches(
            stack, alphas[alphas > 0], outputs, starts, accuracy, host.max_features
        )
        for alpha_index, features, coef, table in batches:
            for fold, result in enumerate(results):
                result.add_batch(alpha_index, outputs, features, coef[fold], table[:, fold], tol)
            if all(result.is_finished(alpha_index + coef.shape[1]) for result in results):
                break
    for problem, result in zip(problems, results, strict=True):
        problem._prepared = alphas, *result.collect_blocks()


def _solve_null(stack: FoldStack, outputs: slice) -> tuple[BatchLoss, Point]:
    """Return the loss of one alpha's tasks, and its minimum in the unpenalized coefficients."""
    loss, penalty, coef = stack.create_tasks(np.ones(1), outputs)
    point, scales = loss.evaluate_coef(coef), loss.measure_scales(coef)
    roundoff = estimate_objective_roundoff(point, penalty, scales, loss.is_quadratic)
    return loss, newton.solve_unpenalized(loss, penalty, point, scales, roundoff)


def _solve_batches(
    stack: FoldStack,
    alphas: FloatArray,
    outputs: slice,
    starts: list[FloatArray | None],
    accuracy: Accuracy,
    max_features: float,
) -> Iterator[tuple[int, IndexArray, FloatArray, FloatArray]]:
    """Yield a first alpha index, the selected features, and their coefficients (F, m, k, s + 1).

    The last item is (3, F, m, k or 1): the gaps, the objectives, and whether each fit is solved.
    """
    output_count, solver = outputs.stop - outputs.start, BatchSolver(accuracy, stack.output_scales)
    length = min(
        _SATURATING_WIDTH // (len(starts) * output_count),
        _MAX_BATCH_SIZE // (stack.task_size * output_count),
        _MAX_LIMITED_LENGTH if max_features < np.inf else len(alphas),
    )
    start, null_coef = None, None if stack.has_exact_null else _solve_null(stack, outputs)[1].coef
    if all(coef is not None for coef in starts):
        values = np.array([coef[outputs] for coef in starts if coef is not None])
        start = copy_to_device(values, stack.device)[:, None]
    for part in split_range(len(alphas), -(-len(alphas) // max(length, 1))):
        loss, penalty, coef = stack.create_tasks(alphas[part], outputs)
        shape = len(starts), part.stop - part.start, output_count, -1
        if null_coef is not None:
            coef = null_coef.repeat(1, shape[1], 1, 1)
        if start is not None:
            warm_coef = coef.clone()
            warm_coef.view(shape)[..., : start.shape[3]] = start
            coef = _select_start(loss, penalty, coef, penalty.clip_coef(warm_coef))
        result: BatchResult = solver.solve_batch(loss, penalty, coef)
        coef = result.coef.view(shape) + 0.0
        start, features = coef[:, -1:], find_support(coef)
        table = torch.stack([field.double() for field in result[1:]]).view(3, *shape[:2], -1)
        coef = coef[..., append_intercept(features, coef.shape[3] - 1)]
        yield part.start, features.numpy(force=True), copy_to_host(coef), copy_to_host(table)


def _select_start(
    loss: BatchLoss, penalty: BatchPenalty, null_coef: Tensor, coef: Tensor
) -> Tensor:
    """Return `coef`, or `null_coef` for each fit where that is no worse."""
    objective = loss.evaluate_coef(coef).value + penalty.compute_value(coef)
    return torch.where(objective < loss.evaluate_coef(null_coef).value, coef, null_coef)


class _FoldResult:
    """The blocks of one fold, of which those before its first unsolved fit are final."""

    def __init__(self, problem: DeviceProblem) -> None:
        self._host, self._blocks = problem._host, list[SolutionBlock]()
        self._solved_count = np.inf
        self._start: FloatArray | None = None

    def add_batch(
        self,
        alpha_index: int,
        outputs: slice,
        features: IndexArray,
        coef: FloatArray,
        table: FloatArray,
        tol: float,
    ) -> None:
        gap, objective, is_solved = table
        count = [*is_solved.all(axis=1).tolist(), False].index(False)
        if count < len(coef) and alpha_index + count < self._solved_count:
            self._solved_count = alpha_index + count
            self._start = np.zeros(self._host.model.statistics.xy_products.shape)
            self._start[outputs, features] = coef[count, :, :-1]
        if count := int(min(count, max(self._solved_count - alpha_index, 0))):
            position = alpha_index, outputs.start, features
            self._blocks += self._host.finalize_fits(
                *position, coef[:count], gap[:count], objective[:count], tol
            )

    def is_finished(self, alpha_count: int) -> bool:
        if self._solved_count < alpha_count:
            return True
        return truncate_path(self._blocks, alpha_count, self._host.max_features)[1] < alpha_count

    def collect_blocks(self) -> tuple[list[SolutionBlock], FloatArray | None]:
        """Return the fits at the alphas that all outputs have solved, and a start for the rest."""
        stops = np.zeros(self._host.model.output_count, int)
        for block in self._blocks:
            stops[block.index_slices[1]] = block.index_slices[0].stop
        count = int(stops.min())
        blocks = [
            block.slice_alphas(0, count - block.first_alpha_index)
            for block in self._blocks
            if block.first_alpha_index < count
        ]
        return blocks, self._start
