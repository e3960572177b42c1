"""The result of cross-validation, and the rules that select alpha from its error curve."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spectre.inputs.rows import InputMetadata
from spectre.results.formatting import format_alpha
from spectre.results.path import Path
from spectre.results.plots import plot_error_curve
from spectre.runtime.types import FloatArray, IndexArray

RULES = ("min", "1se")


@dataclass(frozen=True)
class ErrorCurve:
    """Validation errors (m, c) at `alphas`, with one column per output or one for their sum."""

    alphas: FloatArray
    mean_error: FloatArray
    standard_error: FloatArray

    @classmethod
    def from_fold_errors(
        cls, alphas: FloatArray, errors: FloatArray, fold_weights: FloatArray, repeat_count: float
    ) -> ErrorCurve:
        """Compute the mean and standard error of the K folds' `errors` (K, m, c), as in glmnet.

        Testing each row `repeat_count` times adds no data, so the standard error is that of
        `K / repeat_count` folds.
        """
        mean = np.average(errors, axis=0, weights=fold_weights)
        variance = np.average((errors - mean) ** 2, axis=0, weights=fold_weights)
        # Where this is 0, all folds test the same rows, and the error is that of a single fold.
        degrees_of_freedom = round(len(errors) / repeat_count - 1, 9) or 1.0
        return cls(alphas, mean, np.sqrt(variance / degrees_of_freedom))

    @property
    def min_error(self) -> float:
        """The minimum of `mean_error` over alphas, summed over columns."""
        return float(self.mean_error.min(axis=0).sum())

    def select_alpha_indices(self, rule: str) -> IndexArray:
        """Return the index of the largest alpha whose error `rule` accepts, for each column."""
        max_error = self.mean_error.min(axis=0)
        if rule == "1se":
            max_error += self.standard_error[
                self.select_alpha_indices("min"), np.arange(len(max_error))
            ]
        accepted_alphas = np.where(self.mean_error <= max_error, self.alphas[:, None], -1.0)
        alpha_indices: IndexArray = accepted_alphas.argmax(axis=0)
        return alpha_indices


class CrossValidation:
    """The validation errors and the selected model, as returned by `spectre.cross_validate`.

    Attributes
    ----------
    best : Fit
        Model fitted on all rows, at the alpha that `rule` selects.
    l1_ratio, relax : float
        Values with the lowest error. All attributes but `least_errors` refer to this pair.
    alphas : array of shape (n_alphas,)
        Penalty strengths that were evaluated.
    mean_error, standard_error : arrays of shape (n_alphas,) or (n_alphas, n_outputs)
        Validation error under `scoring`, averaged across folds, and its standard error.
    alpha_min, alpha_1se : float or array of shape (n_outputs,)
        Alpha with the lowest error, and the largest alpha within one standard error of it.
    least_errors : dict
        Lowest `mean_error` for each `l1_ratio`.
    path : Path
        Regularization path on all rows.
    fold_paths : list of Path
        Regularization path on the training rows of each fold.
    predictions : array of shape (n_samples,) or (n_samples, n_outputs), or None
        Out-of-fold predictions at `best.alpha`. For classification they are probabilities: of the
        second class if binomial, and of each if multinomial. None if the data were batches.

    Examples
    --------
    >>> import numpy as np, spectre
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 20))
    >>> y = 2 * X[:, 3] - X[:, 7] + rng.normal(size=100) / 10
    >>> cv = spectre.cross_validate(X, y, l1_ratio=1, rule="1se")
    >>> {3, 7} <= set(cv.best.support)
    True
    >>> cv.best.alpha == cv.alpha_1se
    True
    """

    def __init__(
        self,
        curves: dict[float, ErrorCurve],
        path: Path,
        fold_paths: list[Path],
        alpha_indices: IndexArray,
        predictions: FloatArray | None,
        metadata: InputMetadata,
        per_output: bool,
        error_name: str,
    ) -> None:
        self._curve, self._array_spec = curves[path.l1_ratio], metadata.array_spec
        self._per_output = per_output and not metadata.is_single_output
        self._least_errors = {l1_ratio: curve.min_error for l1_ratio, curve in curves.items()}
        self._fold_paths, self._error_name = fold_paths, error_name
        self.predictions = (
            None
            if predictions is None
            else metadata.array_spec(metadata.restore_output_shape(predictions))
        )
        self.l1_ratio, self.relax, self.path = path.l1_ratio, path.relax, path
        self.best = path._build_fit(alpha_indices, self._get_alpha(alpha_indices))

    @property
    def alphas(self) -> Any:
        """Penalty strengths that were evaluated, of shape (n_alphas,)."""
        return self.path.alphas

    @property
    def mean_error(self) -> Any:
        """Mean validation error: (n_alphas,), or (n_alphas, n_outputs) if `per_output`."""
        return self._copy_errors(self._curve.mean_error)

    @property
    def standard_error(self) -> Any:
        """Standard error of `mean_error` across folds, with the same shape."""
        return self._copy_errors(self._curve.standard_error)

    @property
    def alpha_min(self) -> Any:
        """Alpha with the lowest `mean_error`: a float, or shape (n_outputs,) if `per_output`."""
        return self._select_alpha("min")

    @property
    def alpha_1se(self) -> Any:
        """Largest alpha whose error is within one standard error of that at `alpha_min`."""
        return self._select_alpha("1se")

    @property
    def least_errors(self) -> dict[float, float]:
        """Mapping from each evaluated `l1_ratio` to its lowest `mean_error`."""
        return dict(self._least_errors)

    @property
    def fold_paths(self) -> list[Path]:
        """List of the `Path` fitted on the training rows of each fold."""
        return list(self._fold_paths)

    def _copy_errors(self, errors: FloatArray) -> Any:
        return self._array_spec.copy_array(errors if self._per_output else errors[:, 0])

    def _get_alpha(self, indices: IndexArray) -> float | FloatArray:
        alphas = self._curve.alphas[indices]
        return alphas if self._per_output else float(alphas[0])

    def _select_alpha(self, rule: str) -> Any:
        alpha = self._get_alpha(self._curve.select_alpha_indices(rule))
        return self._array_spec(alpha) if self._per_output else alpha

    def plot(self, ax: Any = None) -> Any:
        """Plot `mean_error` ± `standard_error` against alpha, marking `alpha_min` and `alpha_1se`.

        The top axis shows the number of selected features.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Axes to draw on. By default, a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
        """
        curve = self._curve
        marked_alphas = {
            f"alpha_{rule}": curve.alphas[curve.select_alpha_indices(rule)] for rule in RULES
        }
        return plot_error_curve(
            ax,
            curve.alphas,
            curve.mean_error,
            curve.standard_error,
            marked_alphas,
            self._error_name,
            self.path._count_selected_features(),
        )

    def __repr__(self) -> str:
        return f"{self._format_summary()}\nbest: {self.best!r}"

    def _repr_html_(self) -> str:
        return self.best._format_html(
            f"{self._format_summary()}, best: {self.best._format_summary()}"
        )

    def _format_summary(self) -> str:
        return (
            f"CrossValidation({len(self.fold_paths)} folds, {len(self.path)} alphas, "
            f"l1_ratio={self.l1_ratio:.4g}, min error={self.least_errors[self.l1_ratio]:.6g}, "
            f"alpha_min={format_alpha(self.alpha_min)}, alpha_1se={format_alpha(self.alpha_1se)})"
        )
