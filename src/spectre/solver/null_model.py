"""The fit at an infinite alpha, which has only the unpenalized features."""

from collections.abc import Callable

import numpy as np

from spectre.linalg.min_norm import GramEigendecomposition
from spectre.penalties.base import Penalty
from spectre.penalties.bounds import is_feasible, select_bounds
from spectre.solver.quadratic.least_squares import has_unresolved_signal, select_projected_fits
from spectre.solver.solution import SolutionBlock, WarmStart, flatten_block
from spectre.solver.unpenalized import bound_inverse_min_singular_value, solve_unpenalized
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.gram_model import GramModel


class NullModel:
    """The fit of the unpenalized features, and the treatment of those that are dependent.

    Nothing would limit a step along dependent features that are unpenalized and unbounded. So
    solvers get `reduced_penalty`, which excludes the redundant ones. `get_fast_model` returns
    `model` or its Gram model.
    """

    def __init__(
        self,
        model: QuadraticModel,
        penalty: Penalty,
        get_fast_model: Callable[[], QuadraticModel],
    ) -> None:
        self._model, self.reduced_penalty = model, penalty
        self._dependency: GramEigendecomposition | None = None
        self.fit, self.inverse_min_singular_value = WarmStart.create_zero(model.statistics), 0.0
        indices = penalty.unpenalized_indices
        if not len(indices := indices[model.statistics.x_squared_norms[indices] > 0]):
            return
        decomposition = model.decompose_gram(indices)
        self._unbounded_indices = unbounded_indices = indices[~penalty.is_bounded[indices]]
        if decomposition.is_singular and len(unbounded_indices):
            has_bounds = len(unbounded_indices) < len(indices)
            dependency = model.decompose_gram(unbounded_indices) if has_bounds else decomposition
            if dependency.is_singular:
                self._dependency = dependency
                redundant_indices = unbounded_indices[dependency.redundant_indices]
                self.reduced_penalty = penalty.exclude_features(redundant_indices)
                indices = np.setdiff1d(indices, redundant_indices)
                decomposition = model.decompose_gram(indices)

        whitening, bounds = decomposition.whitening_matrix, select_bounds(penalty.bounds, indices)
        coef = model.statistics.xy_products[:, indices] @ whitening.T @ whitening
        if not is_feasible(coef, bounds):
            submodel = GramModel.from_model(get_fast_model(), indices)
            coef = solve_unpenalized(submodel, bounds).expand_coef(len(indices))[0]
        self.fit = WarmStart.from_coef(get_fast_model(), indices, coef)
        self.inverse_min_singular_value = bound_inverse_min_singular_value(model, decomposition)

    @property
    def has_dependent_features(self) -> bool:
        return self._dependency is not None

    def restore_dependent_features(self, block: SolutionBlock, tol: float) -> SolutionBlock:
        """Give dependent unpenalized features the minimum norm, where that fit is certified too."""
        if self._dependency is None:
            return block
        model, unbounded_indices, shape = self._model, self._unbounded_indices, block.gap.shape
        indices = np.union1d(block.feature_indices, unbounded_indices)
        coef = np.zeros((*shape, len(indices)))
        coef[..., indices.searchsorted(block.feature_indices)] = block.coef
        coef, output_indices = flatten_block(block.first_output_index, coef)
        projected, positions = coef.copy(), indices.searchsorted(unbounded_indices)
        projected[:, positions] = self._dependency.minimize_norm(coef[:, positions])
        coef, gap_increase, objective_change = select_projected_fits(
            model, indices, coef, projected, output_indices, tol
        )
        gap, certified = block.gap + gap_increase.reshape(shape), block.certified
        objective = np.maximum(block.objective + objective_change.reshape(shape), 0.0)
        if has_unresolved_signal(model, self._dependency, unbounded_indices, self.fit):
            gap, certified = gap + objective, np.zeros(shape, bool)
        return SolutionBlock(
            *block[:2], indices, coef.reshape(*shape, -1), gap, objective, certified
        )
