"""Linear solves with the Hessian of the objective, restricted to the free coefficients."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spectre.autograd.penalty_terms import Coupling
from spectre.families.base import Family, Response
from spectre.linalg.gram import check_gram_memory
from spectre.matrix.block import DenseBlock
from spectre.runtime.types import EPS, FloatArray
from spectre.solver.likelihood.steps import compute_inverse_root

# A squared Cholesky pivot below this fraction of its diagonal entry has lost too much precision,
# so the slower SVD is used.
_MIN_STABLE_PIVOT = 1e-9


class _Pseudoinverse(NamedTuple):
    multiply_rows: Callable[[Tensor], Tensor]
    """Applies the pseudoinverse to each row of its argument."""
    range_basis: Tensor | None = None
    """Orthonormal rows that span the range of a singular matrix; None if it is nonsingular."""


class Hessian:
    """For each output, `Xᵀ diag(normalized_weights) X + diag(ridge)` on its free features.

    `X` is (n, s), `normalized_weights` (n, 1), and `ridge` and `is_free` (k, s). The norms of
    groups add a `coupling`.
    """

    def __init__(
        self,
        X: Tensor,
        normalized_weights: Tensor,
        ridge: Tensor,
        is_free: Tensor,
        coupling: Coupling | None,
    ) -> None:
        self._X = X
        self._normalized_weights = normalized_weights
        self._ridge = ridge
        self._is_free = is_free
        self._coupling = coupling

    @cached_property
    def _blocks(self) -> list[tuple[Tensor, Tensor, _Pseudoinverse]]:
        """Output indices, feature indices and pseudoinverse of each distinct diagonal block."""
        Z = self._X * self._normalized_weights.sqrt()
        gram = Z.T @ Z if Z.shape[1] <= len(Z) else None
        outputs_by_key: dict[bytes, list[int]] = {}
        keys = [self._is_free, self._ridge, *(self._coupling[1:] if self._coupling else ())]
        for output_index, key in enumerate(torch.cat(keys, dim=1).numpy(force=True)):
            outputs_by_key.setdefault(key.tobytes(), []).append(output_index)
        blocks = []
        for outputs in outputs_by_key.values():
            features = self._is_free[outputs[0]].nonzero()[:, 0]
            if len(features):
                inverse = _build_pseudoinverse(Z, gram, self._ridge[outputs[0]], features)
                blocks.append((features.new_tensor(outputs)[:, None], features, inverse))
        return blocks

    def is_singular(self) -> bool:
        return any(inverse.range_basis is not None for _, _, inverse in self._blocks)

    def solve_min_norm(self, vectors: Tensor) -> Tensor:
        """Return the minimum-norm solution (k, s) of `H x = vectors`."""
        solution = self._solve_uncoupled(vectors)
        if self._coupling is None or not solution.numel():
            return solution
        # The Woodbury identity adds the coupling, which has rank 1 for each group.
        values, labels = self._coupling
        labels_by_block = [labels[outputs[0], features] for outputs, features, _ in self._blocks]
        products = values.new_zeros(int(labels.max()) + 1)
        products.index_add_(0, labels.flatten(), (values * solution).flatten())
        multipliers = torch.zeros_like(products)
        is_joint = len(labels) > 1 and bool((labels[0] == labels[1]).all())
        blocks = list(zip(self._blocks, labels_by_block, strict=True))
        # Only joint groups connect the blocks of different outputs.
        for connected in [blocks] * bool(blocks) if is_joint else ([block] for block in blocks):
            groups = torch.unique(torch.cat([block_labels for _, block_labels in connected]))
            capacitance = torch.eye(len(groups)).to(values)
            for (outputs, features, inverse), block_labels in connected:
                block, positions = (
                    values[outputs, features],
                    torch.searchsorted(groups, block_labels),
                )
                term = inverse.multiply_rows(torch.eye(len(features)).to(values)) * (
                    block.T @ block
                )
                capacitance.index_put_((positions[:, None], positions), -term, accumulate=True)
            inverse_capacitance = torch.linalg.pinv(capacitance, atol=1e-12, hermitian=True)
            multipliers[groups] = inverse_capacitance @ products[groups]
        return solution + self._solve_uncoupled(values * multipliers[labels])

    def project_to_null_space(self, vectors: Tensor) -> Tensor:
        """Project `vectors` (k, s) onto the null space of the uncoupled Hessian."""
        projection = torch.zeros_like(vectors)
        for outputs, features, (_, range_basis) in self._blocks:
            if range_basis is not None:
                block = vectors[outputs, features]
                projection[outputs, features] = block - block @ range_basis.T @ range_basis
        return projection

    def _solve_uncoupled(self, vectors: Tensor) -> Tensor:
        solution = torch.zeros_like(vectors)
        for outputs, features, inverse in self._blocks:
            solution[outputs, features] = inverse.multiply_rows(vectors[outputs, features])
        return solution


def _build_pseudoinverse(
    Z: Tensor, gram: Tensor | None, ridge: Tensor, features: Tensor
) -> _Pseudoinverse:
    """Factorize `ZᵀZ + diag(ridge)` on the indices `features`. `gram` is `ZᵀZ`, if available."""
    ridge = ridge[features]
    row_count, feature_count = len(Z), len(features)
    if feature_count > 2 * row_count and ridge.all():
        # The Woodbury identity reduces the system to n × n.
        Z = Z[:, features]
        scaled = Z / ridge
        factor = torch.linalg.cholesky(torch.eye(row_count).to(Z).addmm(scaled, Z.T))
        return _Pseudoinverse(
            lambda rows: rows / ridge - torch.cholesky_solve(scaled @ rows.T, factor).T @ scaled
        )
    if feature_count <= row_count or ridge.any():
        check_gram_memory(feature_count)
        if gram is None:
            block = Z[:, features].T @ Z[:, features]
        else:
            block = gram[features[:, None], features]
        block.diagonal().add_(ridge)
        factor, error_code = torch.linalg.cholesky_ex(block)
        is_stable = factor.diagonal().square() > _MIN_STABLE_PIVOT * block.diagonal()
        if not error_code and is_stable.all():
            return _Pseudoinverse(lambda rows: torch.cholesky_solve(rows.T, factor).T)
    augmented = Z[:, features]
    if ridge.any():
        augmented = torch.cat([augmented, ridge.sqrt().diag()[ridge > 0]])
    return _build_svd_pseudoinverse(augmented)


def _build_svd_pseudoinverse(matrix: Tensor) -> _Pseudoinverse:
    """Factorize `matrixᵀ matrix` by the SVD of `matrix`, without squaring its condition number."""
    # Columns of unit norm make the numerical rank independent of the features' scales.
    column_norms = matrix.norm(dim=0)
    _, singular_values, right_vectors = torch.linalg.svd(matrix / column_norms, full_matrices=False)
    is_nonzero = singular_values > singular_values[0] * EPS * max(*matrix.shape, 100)
    factor = right_vectors[is_nonzero] / singular_values[is_nonzero, None] / column_norms
    range_basis = None
    if is_nonzero.sum() < matrix.shape[1]:
        range_basis = torch.linalg.qr((right_vectors[is_nonzero] * column_norms).T).Q.T
        factor = factor @ range_basis.T @ range_basis
    return _Pseudoinverse(lambda rows: rows @ factor.T @ factor, range_basis)


class LikelihoodHessian:
    """The Hessian of a family's objective in the free coefficients of `X` (n, s + 1).

    The last column of `X` is the intercept's. The other arguments are as in `Hessian`.
    """

    def __init__(
        self,
        family: Family,
        X: FloatArray,
        y: FloatArray,
        weights: FloatArray,
        linear_predictor: FloatArray,
        ridge: Tensor,
        is_free: Tensor,
        coupling: Coupling | None,
        fits_intercept: bool,
    ) -> None:
        rows = np.flatnonzero(weights)
        self._loss = family.create_loss(Response(y[rows]), weights[rows])
        self._block, self._linear_predictor = DenseBlock(X[rows]), linear_predictor[rows]
        self._ridge = np.pad(ridge.numpy(force=True), ((0, 0), (0, 1)))
        self._is_free = np.pad(
            is_free.numpy(force=True), ((0, 0), (0, 1)), constant_values=fits_intercept
        )
        self._coupling = [
            np.pad(tensor.numpy(force=True), ((0, 0), (0, 1))) for tensor in coupling or ()
        ]

    @cached_property
    def _inverse_root(self) -> FloatArray:
        outputs, columns = np.nonzero(self._is_free)
        check_gram_memory(2 * len(columns))
        derivatives = self._loss.compute_derivatives(
            np.array([self._linear_predictor.T], order="C")
        )
        hessian = self._loss.compute_gram(derivatives.curvature, self._block, outputs, columns)
        hessian[np.diag_indices(len(hessian))] += self._ridge[outputs, columns]
        if self._coupling:
            values, labels = (array[outputs, columns] for array in self._coupling)
            hessian -= np.outer(values, values) * (labels == labels[:, None])
        return compute_inverse_root(hessian, np.full(len(hessian), 1e-300))

    def solve_min_norm(self, vectors: Tensor) -> Tensor:
        """Return the solution (k, s + 1) of `H x = vectors` of minimum standardized norm."""
        solution, root = np.zeros(self._is_free.shape), self._inverse_root
        solution[self._is_free] = root @ (vectors.numpy(force=True)[self._is_free] @ root)
        return vectors.new_tensor(solution)
