"""The solution at one alpha, and the function that loads a saved one."""

from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from spectre.families.baseline_hazard import BaselineHazard
from spectre.inputs import targets
from spectre.inputs.arrays import to_real_array, validate_finite
from spectre.inputs.feature_groups import FeatureGroups
from spectre.inputs.rows import GAUSSIAN_TARGET, TargetSpec, ValidatedRows
from spectre.inputs.tensors import ArraySpec, requires_gradient
from spectre.results.formatting import (
    MAX_HTML_ROWS,
    format_alpha,
    format_axis_label,
    format_family,
    format_html,
    format_largest,
    format_relative_gap,
    get_feature_labels,
    reduce_groups,
    reduce_outputs,
    select_largest,
)
from spectre.results.plots import plot_coefficients
from spectre.results.prediction import compute_linear_predictor, predict_with_gradients
from spectre.results.predictor import Predictor
from spectre.results.scoring import compute_score
from spectre.results.serialization import (
    FilePath,
    open_archive,
    read_feature_groups,
    read_target,
    write_archive,
    write_target,
)
from spectre.runtime.atomic_write import open_atomic
from spectre.runtime.types import FloatArray, IndexArray
from spectre.tables.encoding import Encoding
from spectre.tables.frames import FeatureNames, build_table


class ConvergenceWarning(UserWarning):
    """Warning that round-off kept the relative duality gap of a fit above `tol`.

    The fit is still returned, with `converged=False`, and its `gap` is still a valid bound.
    """


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Predictor):
    """An elastic-net solution at one alpha, as returned by `spectre.fit`.

    The solution is stored in float64. Arrays are returned as tensors if the training data were
    tensors, and as NumPy arrays otherwise.

    Attributes
    ----------
    coef : array of shape (n_features,) or (n_outputs, n_features)
        Coefficients. A multinomial model has one output for each class.
    intercept : float or array of shape (n_outputs,)
        Intercept.
    support : array of shape (n_selected,)
        Indices of the features with a nonzero coefficient.
    alpha : float or array of shape (n_outputs,)
        Penalty strength.
    l1_ratio : float
        Weight of the L1 term in the penalty, from 0 (ridge) to 1 (lasso).
    relax : float
        Weight of the unpenalized refit. `objective` and `gap` describe the fit before relaxation.
    objective : float
        Objective value, summed over outputs.
    gap : float
        Duality gap: an upper bound on `objective` minus its minimum.
    converged : bool
        Whether each output's gap is at most `tol` times its objective, up to round-off.
    family : str
        Name of the family.
    classes : array or None
        Sorted class labels, for classification. The second is a binomial model's positive class.
    feature_names : tuple of str or None
        Names of the features, if `X` was a table or they were passed.
    selected_features : list of str
        Names of the features in `support`.
    selected_groups : list
        Labels of the groups of `feature_groups` that have a nonzero coefficient.

    Examples
    --------
    >>> import spectre
    >>> X, y = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0]], [0.0, 2.0, 4.0]
    >>> fit = spectre.fit(X, y, alpha=0.1, l1_ratio=1)
    >>> fit.coef.round(2)
    array([1.85, 0.  ])
    >>> fit.predict([[3.0, 0.0]]).round(2)
    array([5.7])
    """

    _alpha: float | FloatArray
    l1_ratio: float
    relax: float
    objective: float
    gap: float
    converged: bool
    _coef: FloatArray
    _intercept: FloatArray
    _array_spec: ArraySpec
    feature_names: FeatureNames | None = None
    _differentiable_parameters: tuple[Any, Any] | None = None
    """`_coef` and `_intercept` as tensors attached to the autograd graph."""
    _encoding: Encoding | None = None
    _target_spec: TargetSpec = GAUSSIAN_TARGET
    _baseline: BaselineHazard | None = None
    _feature_std: FloatArray | None = None
    """(p,), valid on the support. None for a fit from a file that lacks it."""
    _table_library: str | None = None
    _feature_groups: FeatureGroups | None = None

    @property
    def alpha(self) -> Any:
        """Penalty strength: a float, or shape (n_outputs,) after `per_output` cross-validation."""
        if isinstance(self._alpha, float):
            return self._alpha
        return self._array_spec.copy_array(self._alpha)

    @property
    def coef(self) -> Any:
        """Coefficients of shape (n_features,), or (n_outputs, n_features) if `y` was 2-D.

        Those outside the support are exactly 0.
        """
        return self._array_spec.copy_array(
            self._differentiable_parameters[0] if self._differentiable_parameters else self._coef
        )

    @property
    def intercept(self) -> Any:
        """Intercept: a scalar, or shape (n_outputs,) if `y` was 2-D."""
        return self._array_spec.copy_array(
            self._differentiable_parameters[1]
            if self._differentiable_parameters
            else self._intercept
        )

    @property
    def support(self) -> Any:
        """Sorted indices of the features that have a nonzero coefficient for any output."""
        return self._array_spec(self._find_support())

    @property
    def selected_features(self) -> list[str]:
        """Names of the features in `support`. The default names are x0, x1 and so on."""
        return get_feature_labels(self.feature_names, self._find_support())

    @property
    def selected_groups(self) -> list[Any]:
        """Labels of the groups with a nonzero coefficient, in the order of their first features.

        Without `feature_groups`, each feature is a group, and this is `selected_features`.
        """
        if (groups := self._feature_groups) is None:
            return self.selected_features
        return groups.get_labels(groups.find_groups(self._find_support()))

    def to_frame(self) -> Any:
        """Tabulate the nonzero coefficients, by decreasing absolute effect.

        Returns
        -------
        table
            The columns `feature`, `coef` and `effect`, which is the coefficient times the feature's
            standard deviation; and with several outputs `output`, an index or a class. It is a
            table of the library of the training data, or else of pandas.
        """
        return build_table(self._tabulate_coef(), self._table_library)

    def _tabulate_coef(self, max_rows: int | None = None) -> dict[str, Any]:
        coef, effects = np.atleast_2d(self._coef), np.atleast_2d(self._compute_effects())
        outputs, indices = coef.nonzero()
        order = np.argsort(-np.abs(effects[outputs, indices]), kind="stable")[:max_rows]
        entries = outputs, indices = outputs[order], indices[order]
        columns = {
            "feature": np.array(get_feature_labels(self.feature_names, indices), object),
            "coef": coef[entries],
            "effect": effects[entries] * (np.nan if self._feature_std is None else 1.0),
        }
        if len(coef) > 1:
            is_multinomial = self._target_spec.family.couples_outputs
            columns["output"] = self.classes[outputs] if is_multinomial else outputs
        return columns

    def _compute_effects(self) -> FloatArray:
        """Return the values that rank the features: the coefficients, if no scales are known."""
        return self._coef if self._feature_std is None else self._coef * self._feature_std

    def _find_used_features(self) -> IndexArray:
        if self._differentiable_parameters:  # Even a coefficient of zero may have a derivative.
            return np.arange(self._coef.shape[-1])
        return self._find_support()

    def _compute_linear_predictor(self, X: Any, offset: Any) -> tuple[Any, ArraySpec, bool]:
        (matrix, indices, names), array_spec = self._convert_features(X), ArraySpec.from_array(X)
        # Computed for the differentiable case too, because it validates `X`.
        values: Any = compute_linear_predictor(
            matrix, self._coef[..., indices], self._intercept, names
        )
        shape = len(values), self._intercept.size
        offset_values: Any = self._validate_offset(offset, *shape)
        if self._differentiable_parameters or requires_gradient(X) or requires_gradient(offset):
            if not array_spec.device:
                array_spec = (
                    self._array_spec if self._array_spec.device else ArraySpec.from_array(offset)
                )
            coef, intercept = self._differentiable_parameters or (self._coef, self._intercept)
            values = predict_with_gradients(X, matrix, coef[..., indices], intercept)
            if requires_gradient(offset):
                offset_values = offset.to(values).reshape(len(values), -1)
            elif offset is not None:
                offset_values = values.new_tensor(offset_values.copy())
        values = values.reshape(shape)
        return (
            values if offset is None else values + offset_values,
            array_spec,
            self._coef.ndim == 1,
        )

    def predict_survival(
        self, X: Any, times: Any, *, strata: Any = None, offset: Any = None
    ) -> Any:
        """Predict the probability of surviving beyond each of `times`, for a Cox model.

        Parameters
        ----------
        X, offset
            As in `decision_function`.
        times : array of shape (n_times,)
            Times, in any order. A curve is constant after the last event of the training data.
        strata : array of shape (n_samples,), optional
            Required if the model was fitted with strata.

        Returns
        -------
        array of shape (n_samples, n_times)
            `exp(−H(t) exp(η))`, with the baseline hazard `H` under the fit's own `ties`.
        """
        if self._baseline is None:
            raise ValueError(f"predict_survival needs family='cox', not {self.family!r}.")
        times, known = to_real_array("times", times), self._target_spec.strata
        if times.ndim != 1 or np.isnan(times).any():
            raise ValueError(f"times must be a list of numbers without NaN, not {times!r}.")
        self._validate_strata_given(strata)
        values, array_spec, _ = self._compute_linear_predictor(X, offset)
        indices = np.zeros(len(values), np.int64)
        if known is not None:
            labels = targets.to_strata(strata, len(values))
            indices = targets.find_label_indices("strata", labels, known)
        hazards = self._baseline.compute_hazards(to_real_array("X", values)[:, 0], indices, times)
        return array_spec(np.exp(-hazards))

    def _validate_strata_given(self, strata: Any) -> None:
        if (strata is None) != (self._target_spec.strata is None):
            raise ValueError(
                "This model was fitted with strata, so pass strata."
                if strata is None
                else "This model was fitted without strata, so omit strata."
            )

    def score(
        self, X: Any, y: Any, weights: Any = None, *, offset: Any = None, strata: Any = None
    ) -> float:
        """Compute the fraction of deviance that the model explains, which is R² for the Gaussian.

        Parameters
        ----------
        X, offset
            As in `decision_function`.
        y : array of shape (n_samples,) or (n_samples, n_outputs)
            True target values, as in `spectre.fit`.
        weights : array of shape (n_samples,), optional
            Sample weights.
        strata : array of shape (n_samples,), optional
            Required if the model was fitted with strata.

        Returns
        -------
        float
            One minus the deviance over that of the best intercept for these rows, averaged
            uniformly over outputs.
        """
        self._validate_strata_given(strata)
        family, classes = self._target_spec.family, self._target_spec.classes
        X, indices, names = self._convert_features(X)
        rows = ValidatedRows.from_arrays(X, y, weights, None, family, offset, strata)
        rows.validate_total_weight()
        rows = rows.encode_classes(classes)
        values = compute_linear_predictor(rows.X, self._coef[..., indices], self._intercept, names)
        values = values.reshape(len(rows.y), -1)
        if values.shape != rows.y.shape:
            raise ValueError(f"y has {rows.y.shape[1]} outputs, but the fit has {values.shape[1]}.")
        validate_finite("y", rows.y)
        self._validate_offset(offset, *values.shape)
        return compute_score(rows, values)

    def plot(self, ax: Any = None, *, top: int = 20) -> Any:
        """Plot the largest effects, or their norms over outputs and groups, as a bar chart.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Axes to draw on. By default, a new figure is created.
        top : int, default=20
            Maximum number of features, or of groups, to show.

        Returns
        -------
        matplotlib.axes.Axes
        """
        support, groups = self._find_support(), self._feature_groups
        effects = reduce_outputs(self._compute_effects())[support]
        values, labels = reduce_groups(effects, support, self.feature_names, groups)
        axis_label = format_axis_label(self._feature_std is not None, self._intercept.size, groups)
        indices = select_largest(values, top)
        title = (
            f"alpha = {format_alpha(self.alpha)}: "
            f"top {len(indices)} of {len(values)} selected {'groups' if groups else 'features'}"
        )
        return plot_coefficients(
            ax, [labels[i] for i in indices], values[indices], axis_label, title
        )

    def save(self, file: FilePath) -> None:
        """Save the fit in the format that `spectre.load` reads.

        Parameters
        ----------
        file : str or path-like
            Destination. It is replaced atomically, so a failed save leaves it unchanged.
        """
        with open_atomic(file) as stream:
            self._write_archive(stream)

    def _find_support(self) -> IndexArray:
        return np.flatnonzero(np.atleast_2d(self._coef).any(axis=0))

    def _write_archive(self, stream: IO[bytes]) -> None:
        header = {
            "alpha": np.asarray(self._alpha).tolist(),
            "l1_ratio": self.l1_ratio,
            "relax": self.relax,
            "objective": self.objective,
            "gap": self.gap,
            "converged": self.converged,
            "n_columns": self._coef.shape[-1],
            "feature_names": self.feature_names,
            "results": {"device": self._array_spec.device, "double": self._array_spec.is_float64},
            "encoding": self._encoding and self._encoding.to_header(),
        }
        support = self._find_support()
        arrays = {
            "columns": support,
            "coef": self._coef[..., support],
            "intercept": self._intercept,
        }
        if self._feature_std is not None:
            arrays["feature_std"] = self._feature_std[support]
        if self._table_library:
            header["table_library"] = self._table_library
        if groups := self._feature_groups:
            header["group_labels"], arrays["group_indices"] = groups.labels, groups.indices
        target_header, target_arrays = write_target(self._target_spec, self._baseline)
        write_archive(stream, header | target_header, arrays | target_arrays)

    def __repr__(self) -> str:
        return f"{self._format_summary()}\n{self._format_largest()}"

    def _repr_html_(self) -> str:
        return self._format_html(self._format_summary())

    def _format_html(self, summary: str) -> str:
        columns = {key: array.tolist() for key, array in self._tabulate_coef(MAX_HTML_ROWS).items()}
        return format_html(summary, columns, int(np.count_nonzero(self._coef)))

    def _format_largest(self, qualifier: str = "") -> str:
        subject = "coefficients" if self._feature_std is None else "effects"
        listing = format_largest(self.feature_names, reduce_outputs(self._compute_effects()))
        return f"largest {subject}{qualifier}: {listing}"

    def _format_summary(self) -> str:
        unit = "classes" if self._target_spec.family.couples_outputs else "outputs"
        outputs = f", {len(self._coef)} {unit}" if self._coef.ndim == 2 else ""
        relax = f", relax={self.relax:.4g}" if self.relax else ""
        relative_gap = format_relative_gap(self.gap, self.objective, self.converged)
        groups = self._feature_groups
        group_counts = (
            f" in {len(self.selected_groups)} of {len(groups.labels)} groups" if groups else ""
        )
        return (
            f"Fit({format_family(self.family)}alpha={format_alpha(self.alpha)}, "
            f"l1_ratio={self.l1_ratio:.4g}{relax}{outputs}, "
            f"{len(self.support)} of {self._coef.shape[-1]} features selected{group_counts}, "
            f"objective={self.objective:.6g}, relative gap={relative_gap}, "
            f"converged={self.converged})"
        )


def load(file: FilePath) -> Fit:
    """Load a fit saved by `Fit.save` or `spectre fit --out`.

    The file contains no pickle, so loading it runs no code.

    Parameters
    ----------
    file : str or path-like
        File to read.

    Returns
    -------
    Fit
        A fit of tensors returns tensors again, on the CPU if its device is unavailable.

    Raises
    ------
    ValueError
        If the file is damaged, or needs a newer version of Spectre.

    Examples
    --------
    >>> import spectre, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     spectre.fit([[0.0], [1.0]], [0.0, 2.0], alpha=0.5).save(f"{directory}/model.fit")
    ...     spectre.load(f"{directory}/model.fit").alpha
    0.5
    """
    with open_archive(file) as saved:
        support, support_coef = saved["columns"], saved["coef"]
        feature_count, names = saved["n_columns"], saved["feature_names"]
        if (
            support_coef.ndim > 2
            or support_coef.shape != (*saved["intercept"].shape, len(support))
            or (names is not None and len(names) != feature_count)
        ):
            raise ValueError("the stored shapes are inconsistent")
        if (np.diff(support, prepend=-1) <= 0).any() or not np.isfinite(support_coef).all():
            raise ValueError("the feature indices are unsorted, or a coefficient is not finite")
        coef = np.zeros((*support_coef.shape[:-1], feature_count))
        coef[..., support] = support_coef
        feature_std, encoding = None, saved["encoding"] and Encoding.from_header(saved["encoding"])
        if "feature_std" in saved:
            feature_std = np.zeros(feature_count)
            feature_std[support] = saved["feature_std"]
        if encoding and len(encoding.feature_names) != feature_count:
            raise ValueError("the encoding does not match the coefficients")
        array_spec = ArraySpec(saved["results"]["device"], saved["results"]["double"])
        alpha, (target_spec, baseline) = saved["alpha"], read_target(saved)
        return Fit(
            _alpha=np.array(alpha, np.float64) if isinstance(alpha, list) else float(alpha),
            l1_ratio=saved["l1_ratio"],
            relax=saved["relax"],
            objective=saved["objective"],
            gap=saved["gap"],
            converged=saved["converged"],
            _coef=coef,
            _intercept=saved["intercept"][()],
            _array_spec=array_spec.resolve_device(),
            feature_names=None if names is None else tuple(names),
            _encoding=encoding,
            _feature_std=feature_std,
            _table_library=saved.get("table_library"),
            _target_spec=target_spec,
            _baseline=baseline,
            _feature_groups=read_feature_groups(saved),
        )
