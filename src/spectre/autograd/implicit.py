"""Implicit differentiation of a fit through the KKT conditions on its support.

The free coefficients satisfy `F(w, θ) = −∇loss(w) − ∇penalty(w) = 0`, for the arguments `θ`.
Therefore `dw = H⁻¹ ∂F/∂θ dθ`, where `H` is the Hessian of the objective in those coefficients.
torch differentiates `F`, and the backward pass solves one linear system in `H`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spectre.autograd.penalty_terms import GroupNormTerms, PenaltyTerms
from spectre.autograd.support import LeastSquaresSupport, LikelihoodSupport
from spectre.data.sources import ArraySource, FoldSplit
from spectre.inputs.options import Settings
from spectre.inputs.sparse import is_sparse
from spectre.inputs.tensors import ArraySpec, requires_gradient
from spectre.penalties.bounds import select_bounds
from spectre.results.fit import Fit
from spectre.runtime.memory import check_memory
from spectre.runtime.types import IndexArray


def attach_gradients(
    fits: list[Fit], source: ArraySource, settings: Settings, arguments: dict[str, Any]
) -> Fit:
    """Return `fits[0]`, differentiable in those `arguments` of `spectre.fit` that require it.

    With `relax`, `fits[1]` and `fits[2]` are the same fit at `relax=0` and `relax=1`.
    """
    fit, rows, is_relaxed = fits[0], source.rows, len(fits) > 1
    model = source.build_model(FoldSplit(), settings.intercept)
    differentiable = {name: value for name, value in arguments.items() if requires_gradient(value)}
    if is_sparse(differentiable.get("X")):
        raise ValueError(
            "Gradients for a sparse X are not supported. Pass X.to_dense() or X.detach()."
        )
    array_spec = fit._array_spec
    if not array_spec.device:
        array_spec = ArraySpec(str(next(iter(differentiable.values())).device))

    settings = settings.broadcast_to_features(source.feature_count, rows.metadata)
    penalty = settings.build_model_penalty(model, fit.l1_ratio)
    penalized_coef = np.atleast_2d((fits[1] if is_relaxed else fit)._coef)
    grouping, is_selected = settings.build_grouping(len(penalized_coef)), penalized_coef != 0
    # Without an L1 term, the objective is differentiable in a coefficient even where it is zero.
    is_smooth = np.broadcast_to(fit.alpha * penalty.l1_weights == 0, is_selected.shape)
    if not grouping.within_group_ratio:
        is_smooth = is_smooth | penalty.expand_to_groups(is_selected)
    is_active = is_selected | (
        is_smooth & penalty.is_allowed & (model.statistics.x_squared_norms > 0)
    )
    features = np.flatnonzero(is_active.any(axis=0))
    feature_tensor = torch.tensor(features, device=array_spec.device)

    def convert_argument(name: str, validated_value: Any) -> Tensor:
        value = differentiable.get(name, validated_value)
        if not isinstance(value, Tensor):
            value = torch.tensor(np.array(value, np.float64))
        return value.to(array_spec.device, torch.float64)

    def convert_feature_option(name: str) -> Tensor:
        option = convert_argument(name, getattr(settings, name))
        return option.expand(source.feature_count)[feature_tensor]

    X = _select_features(differentiable.get("X", rows.X), features, feature_tensor)
    X = X.to(array_spec.device, torch.float64)
    family, has_offset = rows.family, rows.offset is not None
    if (
        "y" in differentiable
        and family.is_classification
        and (family.couples_outputs or fit.classes.tolist() != [0, 1])
    ):
        raise ValueError("Class labels have no gradient. Pass y.detach().")
    y = convert_argument("y", rows.y).reshape(len(X), -1)
    offset = convert_argument("offset", rows.offset).reshape(len(X), -1) if has_offset else 0.0
    weights = convert_argument("weights", rows.row_weights).reshape(-1, 1)
    normalized_weights = weights / weights.sum()
    x_mean = (normalized_weights.T @ X)[0]
    X_centered = X - x_mean
    lower = convert_feature_option("lower") if "lower" in differentiable else None
    upper = convert_feature_option("upper") if "upper" in differentiable else None
    support = (LeastSquaresSupport if family.is_quadratic else LikelihoodSupport)(
        family=family,
        X=X_centered if settings.intercept else X,
        y=y,
        offset=offset,
        normalized_weights=normalized_weights,
        bounds=select_bounds(penalty.bounds, features),
        differentiable_bounds=(lower, upper),
        fits_intercept=settings.intercept,
    )

    def attach_fit(solved: Fit, is_free: Any, terms: PenaltyTerms | None) -> tuple[Tensor, Tensor]:
        solution = np.atleast_2d(solved._coef)[:, features]
        intercept = X.new_tensor(solved._intercept + solution @ model.statistics.x_mean[features])
        coef, intercept = support.attach_graph(solution, intercept, is_free[:, features], terms)
        if family.couples_outputs:  # The solver centers the classes of an unpenalized feature.
            is_penalized = (penalty.l1_weights + penalty.l2_weights > 0) & bool(terms and fit.alpha)
            is_centered = (~is_penalized & ~penalty.is_bounded)[features] & solution.all(axis=0)
            coef = coef - coef.new_tensor(is_centered) * coef.mean(dim=0)
        intercept = (intercept - coef @ x_mean) * settings.intercept
        return coef, intercept - intercept.mean() * family.couples_outputs

    def build_penalty_terms() -> PenaltyTerms:
        strength, labels = (
            convert_argument("alpha", fit.alpha) * X.new_ones(len(features)),
            grouping.labels,
        )
        if labels is None:
            labels = np.arange(source.feature_count)
        sizes, feature_labels = X.new_tensor(np.bincount(labels)), feature_tensor.new_tensor(labels)
        if settings.penalty_factor is not None:
            # A group has one factor. Its features get equal gradients, so a step keeps it so.
            factors = convert_argument("penalty_factor", settings.penalty_factor).expand(
                len(labels)
            )
            sums = torch.zeros_like(sizes).index_add(0, feature_labels, factors)
            strength = strength * (sums / sizes)[feature_labels[feature_tensor]]
        l1_ratio, scales = convert_argument("l1_ratio", fit.l1_ratio), X.new_ones(len(features))
        if settings.standardize:
            scales = (normalized_weights * X_centered.square()).sum(dim=0).sqrt()
        l1_weights, l2_weights = strength * l1_ratio * scales, strength * (1 - l1_ratio) * scales**2
        if grouping.labels is None and not grouping.is_joint:
            return PenaltyTerms(l1_weights, l2_weights)
        ratio = convert_argument("within_group_ratio", grouping.within_group_ratio)
        norm_weights = strength * l1_ratio * (1 - ratio) * sizes.sqrt()[labels[features]]
        support_labels = feature_tensor.new_tensor(
            np.unique(labels[features], return_inverse=True)[1]
        )
        norms = GroupNormTerms(norm_weights, scales, support_labels, grouping.is_joint)
        return PenaltyTerms(ratio * l1_weights, l2_weights, norms)

    terms = build_penalty_terms() if fit.alpha or "alpha" in differentiable else None
    coef, intercept = attach_fit(fits[1] if is_relaxed else fit, is_active, terms)
    # A fit without a refit has the same coefficients at every value of `relax`.
    if is_relaxed and (family.is_quadratic or (fits[2]._coef != fits[1]._coef).any()):
        is_refitted = np.broadcast_to(
            penalty.find_selected_features(penalized_coef), is_selected.shape
        )
        refit_coef, refit_intercept = attach_fit(fits[2], is_refitted, None)
        fraction = convert_argument("relax", fit.relax)
        coef, intercept = coef.lerp(refit_coef, fraction), intercept.lerp(refit_intercept, fraction)

    # Take the values from the solver and only the gradients from the graph.
    intercept = intercept - intercept.detach() + X.new_tensor(fit._intercept)
    coef = coef - coef.detach() + X.new_tensor(np.atleast_2d(fit._coef)[:, features])
    coef = coef.new_zeros(penalized_coef.shape).index_copy(1, feature_tensor, coef)
    return replace(
        fit,
        _array_spec=array_spec,
        _differentiable_parameters=(
            coef.reshape(fit._coef.shape),
            intercept.reshape(np.shape(fit._intercept)),
        ),
    )


def _select_features(X: Any, features: IndexArray, feature_tensor: Tensor) -> Tensor:
    """Return `X[:, features]` as a dense tensor. `feature_tensor` holds the same indices."""
    check_memory(
        32.0 * X.shape[0] * len(features),
        f"The gradient for {len(features):,} selected features",
        "Use a larger alpha or l1_ratio to select fewer features, or detach the arguments.",
    )
    if isinstance(X, Tensor):
        return X.index_select(1, feature_tensor)
    selected = X[:, features].toarray() if is_sparse(X) else X[:, features]
    return torch.tensor(np.asarray(selected, np.float64))
