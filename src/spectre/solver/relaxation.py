"""The option `relax`: a blend of each fit with the unpenalized refit on its support."""

import numpy as np

from spectre.linalg.min_norm import solve_pivoted_cholesky
from spectre.penalties.base import Penalty
from spectre.penalties.bounds import clip_to_bounds, expand_bounds, is_feasible, select_bounds
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.solution import SolutionBlock
from spectre.solver.unpenalized import solve_unpenalized
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.gram_model import GramModel

# Beyond this many selected features per row, the n × n system is cheaper than the Gram block.
_MAX_FEATURES_PER_ROW = 3


def blend_coef(
    block: SolutionBlock, refit: FloatArray, fraction: float, penalty: Penalty
) -> SolutionBlock:
    """Return `block` with its coefficients moved by `fraction` towards `refit`."""
    bounds = select_bounds(penalty.bounds, block.feature_indices)
    return block._replace(
        coef=clip_to_bounds((1 - fraction) * block.coef + fraction * refit, bounds)
    )


def compute_refits(
    model: QuadraticModel,
    gram_model: GramModel | None,
    penalty: Penalty,
    blocks: list[SolutionBlock],
) -> list[FloatArray]:
    """Return the least-squares refits of each block, in the shape of its `coef`."""
    bounds = penalty.bounds
    max_size = _MAX_FEATURES_PER_ROW * model.statistics.row_count
    if gram_model:
        max_size = model.feature_count
    # Coupled outputs have one support, so the second axis of these masks has length 1.
    masks = [penalty.find_selected_features(block.coef) for block in blocks]
    small_supports = [
        block.feature_indices[mask[mask.sum(axis=2) <= max_size].any(axis=0)]
        for block, mask in zip(blocks, masks, strict=True)
    ]
    shared_indices, shared_model = np.unique(np.concatenate(small_supports)), None
    if len(shared_indices):
        shared_model = GramModel.from_model(gram_model or model, shared_indices)

    def refit_support(indices: IndexArray, outputs: IndexArray) -> FloatArray:
        raise_if_cancelled()
        if shared_model is None or len(indices) > max_size:
            return _solve_on_features(model, indices, outputs, bounds)
        positions = shared_indices.searchsorted(indices)
        xy_products = shared_model.statistics.xy_products[outputs[:, None], positions]
        coef = solve_pivoted_cholesky(shared_model.compute_gram(positions), xy_products)
        if coef is None:
            return _solve_on_features(model, indices, outputs, bounds)
        if is_feasible(coef, support_bounds := select_bounds(bounds, indices)):
            return coef
        submodel = GramModel.from_model(shared_model, positions)
        return _solve_on_features(submodel, np.arange(len(indices)), outputs, support_bounds)

    refits = [np.zeros(block.coef.shape) for block in blocks]
    for block, mask, refit in zip(blocks, masks, refits, strict=True):
        for group, outputs in enumerate(np.split(np.arange(block.coef.shape[1]), mask.shape[1])):
            for i, support in enumerate(mask[:, group]):
                if i and (support == mask[i - 1, group]).all():
                    refit[i, outputs] = refit[i - 1, outputs]
                elif support.any():
                    refit[i, outputs[:, None], support] = refit_support(
                        block.feature_indices[support], outputs + block.first_output_index
                    )
    return refits


def _solve_on_features(
    model: QuadraticModel, indices: IndexArray, outputs: IndexArray, bounds: FloatArray
) -> FloatArray:
    """Return the least-squares coefficients (k, s), with all other features excluded."""
    support_bounds = np.zeros((model.feature_count, 2))
    support_bounds[indices] = expand_bounds(select_bounds(bounds, indices), len(indices))
    block = solve_unpenalized(model.select_outputs(outputs), support_bounds)
    return block.expand_coef(model.feature_count).take(indices, axis=2).squeeze(0)
