import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import spectre
from tests.oracle import make_regression

X, y = make_regression()
TABLE = pd.DataFrame(X, columns=["cost $x^$", *"bcdefgh"])


def draw_plot(result, **options):
    ax = Figure().subplots()
    assert result.plot(ax, **options) is ax
    ax.figure.draw_without_rendering()
    return ax


def test_fit_plot_shows_the_largest_effects():
    fit = spectre.fit(TABLE * np.geomspace(1e-2, 1e2, X.shape[1]), y, 0.01, standardize=True)
    effects = spectre.fit(TABLE / X.std(axis=0), y, 0.01).coef
    ax, order = draw_plot(fit, top=3), np.argsort(-abs(effects))[:3]
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(effects[order])
    labels = [label.get_text().replace("\\", "") for label in ax.get_yticklabels()]
    assert labels == TABLE.columns[order].tolist()


def test_path_plot_labels_the_largest_effects():
    path = spectre.fit_path(TABLE, y)
    effects = path.coef * X.std(axis=0)
    ax, largest_index = draw_plot(path, top=2), abs(effects).max(0).argmax()
    assert np.allclose(ax.lines[0].get_ydata(), effects[:, largest_index])
    raw_line = draw_plot(path, standardize=False).lines[0]
    assert abs(raw_line.get_ydata()).max() == abs(path.coef).max()
    assert len(ax.texts) == 2
    assert TABLE.columns[largest_index] in [text.get_text().replace("\\", "") for text in ax.texts]


def test_cross_validation_plot_marks_alpha_min_and_alpha_1se():
    cv = spectre.cross_validate(X, y)
    marked_alphas = [
        line.get_xdata()[0] for line in draw_plot(cv).lines if "alpha" in line.get_label()
    ]
    assert marked_alphas == [cv.alpha_min, cv.alpha_1se]


def test_cross_validation_plot_counts_selected_features_on_top():
    cv = spectre.cross_validate(X, y)
    (top_axis,) = draw_plot(cv).child_axes
    counts = dict(zip(cv.alphas, np.count_nonzero(cv.path.coef, axis=1), strict=True))
    labels = [int(label.get_text()) for label in top_axis.get_xticklabels()]
    assert labels == [counts[alpha] for alpha in top_axis.get_xticks()]
    assert len(set(labels)) > 2


def test_stability_plot_shows_frequencies_and_threshold():
    stability = spectre.stability_selection(TABLE, y, subsamples=10)
    ax = draw_plot(stability)
    assert ax.patches[0].get_width() == stability.frequency.max()
    assert ax.lines[0].get_xdata()[0] == stability.threshold


def test_plot_handles_empty_support_zero_alpha_and_multiple_outputs():
    Y = make_regression(output_count=3)[1]
    for result in (
        spectre.fit(X, y, 1e9),
        spectre.fit(X, Y),
        spectre.fit_path(X, Y, [0, 1, 0.1]),
        spectre.fit_path(X, y, [1e9]),
        spectre.cross_validate(X, Y, per_output=True),
    ):
        assert draw_plot(result).get_xlabel()


def test_standardized_fold_path_plot_scales_by_feature_std():
    X_shifted, folds = X + 10, np.arange(len(X)) % 3
    cv = spectre.cross_validate(X_shifted, y, 10, folds=folds, intercept=False)
    for path, rows in ((cv.path, X_shifted), (cv.fold_paths[1], X_shifted[folds != 1])):
        effects = path.coef * rows.std(axis=0)
        expected = effects[:, abs(effects).max(axis=0).argmax()]
        assert draw_plot(path, standardize=True).lines[0].get_ydata() == pytest.approx(expected)


def test_import_error_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"spectre-elastic\[plot\]"):
        spectre.fit(X, y).plot()
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "spectre.sklearn", raising=False)
    with pytest.raises(ImportError, match=r"spectre-elastic\[sklearn\]"):
        __import__("spectre.sklearn")


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("use_moments", [True, False])
def test_standardized_path_plot_scales_by_feature_std(intercept, use_moments):
    X_shifted = X + 10
    data = (spectre.Moments().update(X_shifted, y),) if use_moments else (X_shifted, y)
    path = spectre.fit_path(*data, alphas=10, intercept=intercept)
    effects = path.coef * X_shifted.std(axis=0)
    expected = effects[:, abs(effects).max(axis=0).argmax()]
    assert draw_plot(path, standardize=True).lines[0].get_ydata() == pytest.approx(expected)
