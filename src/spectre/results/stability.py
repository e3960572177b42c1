"""The result of stability selection."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from spectre.inputs.feature_groups import FeatureGroups
from spectre.inputs.tensors import ArraySpec
from spectre.results.formatting import (
    MAX_HTML_ROWS,
    format_html,
    format_largest,
    get_feature_labels,
    select_largest,
)
from spectre.results.plots import plot_frequencies
from spectre.runtime.types import FloatArray, IndexArray
from spectre.tables.frames import FeatureNames


@dataclass(frozen=True, repr=False, eq=False)
class Stability:
    """Selection frequencies of the features, as returned by `spectre.stability_selection`.

    Attributes
    ----------
    frequency : array of shape (n_features,)
        Fraction of subsamples in which each feature is among the first to enter the path.
    selected : array of shape (n_selected,)
        Indices of the features whose `frequency` is at least `threshold`.
    selected_features : list of str
        Their names.
    selected_groups : list
        Labels of their groups. With `feature_groups`, a feature has the frequency of its group.
    threshold : float
        Minimum frequency of a selected feature.
    max_features : int
        Maximum number of penalized features, or groups, recorded per subsample.
    subsamples : int
        Number of subsamples, each with half of the rows.
    feature_names : tuple of str or None
        As in `Fit`.

    Examples
    --------
    >>> import numpy as np, spectre
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 20))
    >>> y = 2 * X[:, 3] - X[:, 7] + rng.normal(size=100) / 10
    >>> spectre.stability_selection(X, y, subsamples=20, max_features=2).selected
    array([3, 7])
    """

    threshold: float
    max_features: int
    subsamples: int
    feature_names: FeatureNames | None
    _frequency: FloatArray
    _array_spec: ArraySpec
    _feature_groups: FeatureGroups | None = None

    @property
    def frequency(self) -> Any:
        """Selection frequency of each feature, of shape (n_features,)."""
        return self._array_spec.copy_array(self._frequency)

    @property
    def selected(self) -> Any:
        """Sorted indices of the features whose `frequency` is at least `threshold`."""
        return self._array_spec(self._find_selected_indices())

    @property
    def selected_features(self) -> list[str]:
        """Names of the `selected` features."""
        return get_feature_labels(self.feature_names, self._find_selected_indices())

    @property
    def selected_groups(self) -> list[Any]:
        """Labels of the selected groups. Without `feature_groups`, this is `selected_features`."""
        if (groups := self._feature_groups) is None:
            return self.selected_features
        return groups.get_labels(groups.find_groups(self._find_selected_indices()))

    def _get_frequencies(self) -> tuple[FeatureNames | None, FloatArray]:
        """Return the names and the frequencies of the groups, or else of the features."""
        if (groups := self._feature_groups) is None:
            return self.feature_names, self._frequency
        frequency = np.empty(len(groups.labels))
        frequency[groups.indices] = self._frequency
        return tuple(map(str, groups.labels)), frequency

    def _find_selected_indices(self) -> IndexArray:
        return np.flatnonzero(self._frequency >= self.threshold)

    def plot(self, ax: Any = None, *, top: int = 20) -> Any:
        """Plot the highest selection frequencies as a bar chart, with a line at `threshold`.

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
        names, frequency = self._get_frequencies()
        indices = select_largest(frequency, top)
        labels = get_feature_labels(names, indices)
        return plot_frequencies(ax, labels, frequency[indices], self.threshold)

    def __repr__(self) -> str:
        return (
            f"{self._format_summary()}\nmost frequent: {format_largest(*self._get_frequencies())}"
        )

    def _repr_html_(self) -> str:
        names, frequency = self._get_frequencies()
        indices = select_largest(frequency, MAX_HTML_ROWS)
        labels = get_feature_labels(names, indices)
        columns = {self._unit: labels, "frequency": frequency[indices].tolist()}
        return format_html(self._format_summary(), columns, int(np.count_nonzero(frequency)))

    @property
    def _unit(self) -> str:
        return "group" if self._feature_groups else "feature"

    def _format_summary(self) -> str:
        return (
            f"Stability({self.subsamples} subsamples, max_features={self.max_features}, "
            f"threshold={self.threshold:.3g}, {len(self.selected_groups)} of "
            f"{len(self._get_frequencies()[1])} {self._unit}s selected)"
        )
