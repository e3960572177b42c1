"""The exact solve of a linear layer, which `ElasticLinear` and `ElasticGLM` share."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch import nn

from spectre.alpha_grid import validate_alphas
from spectre.data.batches import flatten_rows, identity
from spectre.data.loading import load_data_source
from spectre.data.sources import DataSource, FoldSplit
from spectre.families.base import Family
from spectre.fitting import solve_source_path
from spectre.inputs import scalars
from spectre.inputs.moments import Moments
from spectre.inputs.options import Settings, validate_rank_options
from spectre.inputs.rows import ValidatedRows
from spectre.inputs.tensors import is_accelerator
from spectre.parametric import layer, private_api, rounding, training_data
from spectre.parametric.batch import DataBatch
from spectre.parametric.linear_module import PenalizedLinear
from spectre.parametric.objective_check import (
    build_unsolvable_error,
    generate_probe_batch,
    sample_rows,
)
from spectre.parametric.regularizer import Regularizer
from spectre.results.cross_validation import CrossValidation
from spectre.results.fit import Fit
from spectre.results.path import warn_if_unconverged
from spectre.results.prediction import compute_linear_predictor
from spectre.runtime.distributed import Communicator
from spectre.runtime.threads import limit_blas_threads
from spectre.selection.cross_validation import cross_validate_with_source
from spectre.subproblem.statistics import SummaryStatistics


class ElasticModule(PenalizedLinear):
    """A subclass calls `__init__` with its validated loss, and then saves its hyperparameters."""

    def __init__(
        self,
        *,
        model: Any,
        family: Family,
        loss_fn: nn.Module,
        alpha: float,
        l1_ratio: float,
        exact_finish: bool,
        penalty_options: dict[str, Any],
        **training_options: Any,
    ) -> None:
        # Validate all arguments before the base class moves the user's layer to `device`.
        self.alpha, self.l1_ratio, self._family = alpha, l1_ratio, family
        self.exact_finish = scalars.validate_bool("exact_finish", exact_finish)
        container = layer.build_linear_container(model)
        self._regularizer = Regularizer(*container, **penalty_options)
        if family.couples_outputs and len(next(container.parameters())) < 2:
            raise ValueError(
                "family='multinomial' needs one output for each class, but the layer has 1. "
                "Use family='binomial' for one output."
            )
        super().__init__(model=container, **training_options)
        self.loss_fn = loss_fn

    def fit(self, X: Any, target: Any = None, *, weights: Any = None, group: Any = None) -> Self:
        """Minimize the objective exactly, without a Trainer. An error leaves the layer unchanged.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, in_features)
            Training data. Without `target`, a loader of batches or a `spectre.Moments`.
        target : array-like of shape (n_samples,) or (n_samples, out_features), optional
            Target values.
        weights : array-like of shape (n_samples,), optional
            Non-negative sample weights. With a loader, put them in the batches instead.
        group : torch.distributed.ProcessGroup, optional
            Process group. Each rank passes its own samples and gets the fit of all samples.

        Returns
        -------
        Self
            The fitted module.
        """
        with validate_rank_options({"group": group}) as arguments:
            self.validate_solvable()
            if isinstance(X, Moments) and self.bias is not None and not self._fits_intercept:
                raise ValueError(
                    "Moments cannot be fitted with a frozen bias. Pass batches instead."
                )
            arguments += self.alpha, self.l1_ratio, self._regularizer.settings
        self._solve_data(X, target, weights=weights, group=group)
        return self

    def fit_cv(
        self, X: Any, target: Any = None, *, weights: Any = None, **options: Any
    ) -> CrossValidation:
        """Select `alpha` and `l1_ratio` by cross-validation, and store the selected fit.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, in_features)
            Training data. Without `target`, a loader of batches.
        target : array-like of shape (n_samples,) or (n_samples, out_features), optional
            Target values.
        weights : array-like of shape (n_samples,), optional
            Non-negative sample weights.
        **options
            Options of `spectre.cross_validate`, except for `per_output`, `relax`, `offset`,
            `intercept`, and those that the constructor sets. `l1_ratio` defaults to the module's
            value if one was set, and otherwise to the default of `spectre.cross_validate`.

        Returns
        -------
        spectre.CrossValidation
            The result for `reduce="mean"` and `sign=1`. With other `loss_kwargs`, the module's
            `alpha` is rescaled so that `loss` has the same minimizer.

        Examples
        --------
        >>> from spectre.parametric import ElasticLinear
        >>> X = np.random.default_rng(0).normal(size=(50, 3))
        >>> module = ElasticLinear(model=nn.Linear(3, 1), l1_ratio=1.0)
        >>> result = module.fit_cv(X, X[:, 0], rule="1se")
        >>> bool(module.alpha == result.alpha_1se)
        True
        """
        self.validate_solvable()
        self._validate_cv_options(options)
        options.setdefault("intercept", self._fits_intercept)
        options.setdefault("l1_ratio", None if self._has_default_l1_ratio else self.l1_ratio)
        if target is not None:
            X, weights, target = flatten_rows(X, weights, target)
        options |= self._regularizer.options | self._family.to_options() | {"weights": weights}
        result, source = cross_validate_with_source(X, target, self._load_source, True, **options)
        statistics = result.path._statistics
        alpha = self._get_loss_scale(statistics) * result.best.alpha
        with limit_blas_threads():
            self._write_fit(result.best, alpha, result.l1_ratio, source, statistics)
        return result

    def _validate_cv_options(self, options: dict[str, Any]) -> None:
        """Reject options for which the selected fit would not minimize `loss`."""
        if not self.weight.requires_grad:
            raise ValueError("fit_cv needs a trainable weight, but weight.requires_grad is False.")
        if options.get("per_output"):
            raise ValueError(
                "fit_cv does not support per_output, because a module has a single alpha. "
                "Use spectre.cross_validate."
            )
        if options.get("intercept", self._fits_intercept) != self._fits_intercept:
            raise ValueError(
                f"intercept={options['intercept']!r} conflicts with the layer, which fits an "
                "intercept if and only if it has a trainable bias. Omit intercept."
            )
        if options.get("offset") is not None:
            raise ValueError("A module has no offset. Use spectre.cross_validate.")
        if penalty_options := options.keys() & {
            *self._regularizer.options,
            "family",
            "tweedie_power",
        }:
            raise ValueError(
                f"{min(penalty_options)} is part of the module's loss. Pass it to the constructor."
            )
        if np.any(options.get("relax", 0)):
            raise ValueError(
                "fit_cv does not support relax, because a relaxed fit does not minimize loss. "
                "Use spectre.cross_validate."
            )
        alphas = validate_alphas(options.get("alphas", 1))
        if not isinstance(alphas, int) and not alphas.all():
            raise ValueError("alphas must be positive for fit_cv, but contains 0.")

    @property
    def _fits_intercept(self) -> bool:
        bias = self.bias
        return bias is not None and bias.requires_grad

    def validate_solvable(self) -> None:
        if not all(isinstance(tensor, nn.Parameter | None) for tensor in (self.weight, self.bias)):
            raise build_unsolvable_error("The layer's weight or bias is not an nn.Parameter.")

    def _load_source(
        self, X: Any, target: Any, settings: Settings, *arguments: Any, **options: Any
    ) -> DataSource:
        """Call `load_data_source` for this layer, and check a custom `loss` on the first rows."""
        family, (output_count, feature_count) = self._family, self.weight.shape
        if settings.device is None and is_accelerator(device := str(self.weight.device)):
            settings = replace(settings, device=device)
        has_custom_loss, sample = self._has_custom_loss(), list[DataBatch]()

        def prepare_rows(rows: ValidatedRows) -> ValidatedRows:
            if has_custom_loss and not sample and (batch := sample_rows(rows)) is not None:
                sample.append(batch)
            self._validate_shape(
                rows.X.shape[1], output_count if family.couples_outputs else rows.y.shape[1]
            )
            return self._add_frozen_offset(rows)

        classes = np.arange(output_count if family.couples_outputs else 2)
        options |= {"transform_rows": prepare_rows, "classes": classes, "reads_offset": False}
        source = load_data_source(X, target, settings, *arguments, encodes_table=False, **options)
        with Communicator(settings.group).synchronize_errors():
            if has_custom_loss and (sample or family.is_quadratic):
                data, weights, y = (
                    sample[0] if sample else generate_probe_batch(feature_count, output_count)
                )
                y = y.to(self.weight if family.is_quadratic else self.weight.device)
                weights = None if weights is None else weights.to(self.weight)
                self.validate_loss(DataBatch(data.to(self.weight), weights, y))
        return source

    def _has_custom_loss(self) -> bool:
        """Return whether `loss` can run user code. Only then is its costly check needed."""
        return any(
            (type(module) is not nn.Linear and not type(module).__module__.startswith("spectre."))
            or vars(module).keys() & {"loss", "forward", "forward_step"}
            or private_api.has_forward_hooks(module)
            for module in self.modules()
        )

    def _validate_shape(self, feature_count: int, output_count: int) -> None:
        self._validate_feature_count(feature_count)
        out_features = self._layer.out_features
        if output_count != out_features:
            raise ValueError(
                f"target has {output_count} outputs, but the layer gives {out_features}."
            )

    def _add_frozen_offset(self, rows: ValidatedRows) -> ValidatedRows:
        """Make a frozen bias an offset; and a frozen weight, unless moments can account for it."""
        offset = None
        if self.bias is not None and not self._fits_intercept:
            offset = np.broadcast_to(
                layer.to_float64_array(self.bias), (len(rows.y), len(self.bias))
            )
        if not (self.weight.requires_grad or self._family.is_quadratic):
            coef = layer.to_float64_array(self.weight)
            offset = compute_linear_predictor(
                rows.X, coef, np.zeros(1) if offset is None else offset
            )
        return rows if offset is None else replace(rows, offset=offset)

    def _get_loss_scale(self, statistics: SummaryStatistics) -> float:
        """Return the factor by which `loss_fn` scales the mean deviance, and divides alpha."""
        return 1.0

    def solve_batches(
        self, batches: Iterable[Any], transform_batch: Callable[[Any], Any], group: Any
    ) -> float:
        self.validate_solvable()
        return self._solve_data(batches, None, transform_batch=transform_batch, group=group)

    def _solve_data(
        self,
        X: Any,
        target: Any,
        *,
        weights: Any = None,
        transform_batch: Callable[[Any], Any] = identity,
        group: Any = None,
    ) -> float:
        """Read the data, write the optimum to the layer, and return its objective."""
        if target is not None:
            X, weights, target = flatten_rows(X, weights, target)
        fit_intercept, is_frozen = self._fits_intercept, not self.weight.requires_grad
        settings = replace(
            self._regularizer.settings, intercept=fit_intercept, **self._family.to_options()
        )
        source = self._load_source(
            X,
            target,
            replace(settings, weights=weights, group=group),
            transform_batch=transform_batch,
        )
        with limit_blas_threads():
            statistics = source.run_task(
                lambda: source.build_model(FoldSplit(), fit_intercept).statistics
            )
            self._validate_shape(len(statistics.x_mean), len(statistics.y_mean))
            if is_frozen and self._family.is_quadratic:
                return self._solve_bias(source, statistics)
            if is_frozen:
                settings = replace(settings, penalty_factor=np.array(np.inf))
            alphas = np.array([self.alpha / self._get_loss_scale(statistics)])
            path = solve_source_path(source, alphas, self.l1_ratio, settings)
            warn_if_unconverged([path], settings.tol)
            fit = path[0]
            self._write_fit(fit, self.alpha, self.l1_ratio, source, statistics)
        if is_frozen:
            return fit.objective + self._compute_penalty_value()
        return self._get_loss_scale(statistics) * fit.objective

    def _compute_penalty_value(self) -> float:
        penalty = self._regularizer.build_penalty(self.l1_ratio, self._regularizer.feature_std)
        coef = layer.to_float64_array(self.weight)
        return self.alpha * float(penalty.compute_value(coef))

    def _solve_bias(self, source: DataSource, statistics: SummaryStatistics) -> float:
        """Solve for the bias when the weight is frozen, by least squares. Return the objective."""
        coef, scale = layer.to_float64_array(self.weight), self._get_loss_scale(statistics)

        def compute_rss() -> float:
            model = source.build_model(FoldSplit(), self._fits_intercept)
            feature_indices = np.arange(model.feature_count)
            return float(model.compute_rss(feature_indices, coef, model.output_indices).sum())

        rss = source.run_task(compute_rss)
        _, bias_error = layer.write_solution(
            self._layer, coef, statistics.x_mean, statistics.y_mean, self._fits_intercept
        )
        self._regularizer.update_feature_std(source)
        self._record_solve(scale * float(bias_error @ bias_error) / 2)
        return scale * rss / 2 + self._compute_penalty_value()

    def _write_fit(
        self,
        fit: Fit,
        alpha: float,
        l1_ratio: float,
        source: DataSource,
        statistics: SummaryStatistics,
    ) -> None:
        """Store `fit`, the optimum for `alpha` and `l1_ratio`, and its gap after rounding."""
        weight, is_quadratic, x_mean = self.weight, self._family.is_quadratic, statistics.x_mean
        coef = fit._coef.reshape(weight.shape)
        centered_bias = statistics.y_mean if is_quadratic else fit._intercept + coef @ x_mean
        if is_quadratic:
            rounding.warn_on_precision_loss(weight.dtype, coef, statistics, fit.objective)
        if weight.requires_grad:
            arguments = coef, x_mean, centered_bias
        else:  # The fit has the frozen weight as its offset, so its intercept is the bias.
            arguments = layer.to_float64_array(weight), 0 * x_mean, centered_bias
        rounded_coef, bias_error = layer.write_solution(
            self._layer, *arguments, self._fits_intercept
        )
        self._regularizer.update_feature_std(source)
        self.feature_names = fit.feature_names
        if (alpha, l1_ratio) != (self.alpha, self.l1_ratio):
            self.alpha, self.l1_ratio = alpha, l1_ratio
        penalty = self._regularizer.build_penalty(l1_ratio, self._regularizer.feature_std)
        if is_quadratic:
            gap = rounding.bound_rounded_gap(fit, rounded_coef, bias_error, penalty, statistics)
        else:
            coefs = np.array([coef, rounded_coef * weight.requires_grad])
            biases = np.array([centered_bias, centered_bias + bias_error])
            gap = source.run_task(
                lambda: rounding.measure_rounded_gap(
                    fit,
                    source.build_model(FoldSplit(), self._fits_intercept),
                    coefs,
                    biases,
                    penalty,
                )
            )
            rounding.warn_on_gap_increase(weight.dtype, gap, fit)
        self._record_solve(self._get_loss_scale(statistics) * gap)

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer: Any = self.trainer
        if self._regularizer.settings.standardize and not trainer.fast_dev_run:
            if reason := training_data.explain_unreadable_data(trainer):
                raise ValueError(
                    f"standardize needs a pass over the training data before training. {reason} "
                    "Standardize the data beforehand instead."
                )
            source = load_data_source(
                training_data.get_training_batches(trainer),
                None,
                Settings(group=training_data.get_process_group(trainer)),
                transform_batch=partial(private_api.prepare_training_batch, trainer),
                reads_offset=False,
            )
            self._validate_feature_count(source.feature_count)
            self._regularizer.update_feature_std(source)

    def get_constructor_arguments(self) -> dict[str, Any]:
        return {
            "model": layer.describe_layer(self.model, self._layer),
            **self.get_objective_arguments(),
            **super().get_constructor_arguments(),
            "exact_finish": self.exact_finish,
        }
