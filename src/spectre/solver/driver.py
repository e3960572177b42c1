"""Run the selected solvers, and pass each uncertified fit on to the next one."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from spectre.runtime import progress
from spectre.runtime.threads import raise_if_cancelled, run_parallel
from spectre.solver.certificate import compute_certificate
from spectre.solver.dispatch import select_solvers
from spectre.solver.quadratic.refinement import refine_uncertified
from spectre.solver.solution import PathProblem, SolutionBlock
from spectre.subproblem.gram_model import GramModel


def solve_problem(problem: PathProblem, gram_model: GramModel | None) -> list[SolutionBlock]:
    """Return blocks that cover every alpha and output, unless `max_features` ends the path."""
    plan, model = select_solvers(problem, gram_model), gram_model or problem.model
    alpha_count = len(problem.alphas)

    def solve_batch(outputs: slice) -> list[SolutionBlock]:
        batch_blocks, output_indices = [], range(outputs.start, outputs.stop, plan.coupled_count)
        is_solved = np.zeros((alpha_count + 1, len(output_indices)), bool)
        for alpha_index, coef in plan.batch_solver(outputs) if plan.batch_solver else ():
            raise_if_cancelled()
            certificate = compute_certificate(
                problem, model, alpha_index, outputs.start, np.arange(model.feature_count), coef
            )
            alpha_slice = certificate.block.index_slices[0]
            is_solved[alpha_slice] = certificate.get_solved_mask(problem.refine_to_roundoff)
            batch_blocks.append(certificate.block.slice_alphas(0, len(coef)))
        solved_counts, path_blocks = is_solved.argmin(axis=0).tolist(), list[SolutionBlock]()
        progress.advance_progress(sum(solved_counts))
        for i, (output_index, count) in enumerate(zip(output_indices, solved_counts, strict=True)):
            if count == alpha_count:
                continue
            for block in batch_blocks:
                block.coef[max(count - block.first_alpha_index, 0) :, i] = 0.0
            blocks = plan.path_solver(slice(output_index, output_index + plan.coupled_count), count)
            path_blocks += _stop_at_max_features(problem, refine_uncertified(problem, blocks))
        return batch_blocks + path_blocks

    cost = alpha_count * model.output_count * model.matvec_cost
    return list(chain.from_iterable(run_parallel(solve_batch, plan.output_batches, cost)))


def _stop_at_max_features(
    problem: PathProblem, blocks: Iterator[SolutionBlock]
) -> Iterator[SolutionBlock]:
    """Yield `blocks` up to the first in which a fit selects more than `max_features`."""
    for block in blocks:
        progress.advance_progress(block.gap.size)
        yield block
        may_exceed = len(block.feature_indices) > problem.max_features
        if may_exceed and block.coef.any(axis=1).sum(axis=1).max() > problem.max_features:
            return
