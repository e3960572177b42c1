"""Conversion of the user's input to a `DataSource`, in one pass over the data."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from spectre.data.batches import BatchStream, identity
from spectre.data.distributed_source import DistributedSource
from spectre.data.folds import build_folds, validate_fold_weights, validate_stream_folds
from spectre.data.sources import (
    ArraySource,
    DataSource,
    MomentsSource,
)
from spectre.data.stream_loading import load_moments, load_scanned_rows, scan_rows
from spectre.inputs.arrays import validate_weights
from spectre.inputs.moments import Moments
from spectre.inputs.options import Settings
from spectre.inputs.placement import assign_device
from spectre.inputs.rows import ValidatedRows
from spectre.inputs.targets import Labels, select_classes
from spectre.inputs.tensors import ArraySpec, is_accelerator
from spectre.runtime import progress
from spectre.runtime.devices import DeviceMemoryGuard
from spectre.runtime.distributed import Communicator
from spectre.tables.frame_encoding import encode_training_table
from spectre.tables.frames import FeatureNames, drop_pandas_index, is_table, to_eager_frame


@DeviceMemoryGuard()
def load_data_source(
    X: Any,
    y: Any,
    settings: Settings,
    folds: Any = None,
    seed: int = 0,
    *,
    groups: Any = None,
    encodes_table: bool = True,
    transform_batch: Callable[[Any], Any] = identity,
    transform_rows: Callable[[ValidatedRows], ValidatedRows] = identity,
    needs_rows: bool = False,
    classes: Labels | None = None,
    reads_offset: bool = True,
) -> DataSource:
    """Build the source of arrays `X` and `y`, or of batches or `Moments` if `y` is None.

    `transform_batch` is applied to each batch before validation, and `transform_rows` to all
    validated rows. Gaussian batches are reduced to moments unless `needs_rows`. `classes` default
    to those of all rows. For `reads_offset`, see `BatchStream`. Unless `encodes_table`, each column
    of a table must be one feature.
    """
    communicator, family = Communicator(settings.group), settings.create_family()
    rows, scan, labels = None, None, list[Labels]()
    source: DataSource | None = None
    show_bar = settings.progress if communicator.rank == 0 else False
    with communicator.synchronize_errors():
        if family.is_survival and (y is None or communicator.rank_count > 1):
            raise ValueError(
                "family='cox' needs its rows in memory on one process, because a risk set spans "
                "them all. Pass X and y as arrays, without group."
            )
        if y is None and (groups is not None or settings.missing):
            name = "missing" if groups is None else "groups"
            raise ValueError(f"{name} needs X and y in memory, and not batches or Moments.")
        if y is not None:
            rows = load_rows(X, y, settings, encodes_table and communicator.rank_count == 1)
            rows = transform_rows(rows)
            labels = [rows.find_labels()] if family.is_classification else []
        elif isinstance(X, Moments):
            source = _load_moments(X, settings, folds)
        else:
            _validate_stream_arguments(X, settings)
            fold_count = 1 if folds is None else validate_stream_folds(folds)
            transforms = transform_batch, transform_rows
            stream = BatchStream(
                X,
                communicator,
                fold_count,
                seed,
                *transforms,
                family,
                reads_offset,
                settings.device,
            )
            with progress.show_progress(show_bar, unit="row"):
                if needs_rows or not family.is_quadratic:
                    labels = (scan := scan_rows(stream)).labels
                else:
                    source = load_moments(stream, settings.intercept)
    if family.is_classification and classes is None:
        labels = [
            item
            for items in communicator.gather_results(lambda: labels)
            for item in items
            if len(item)
        ]
        if labels:
            classes = select_classes(family, np.unique(np.concatenate(labels)))
    intercept = settings.intercept or communicator.rank_count > 1
    with communicator.synchronize_errors():
        if rows is not None:
            rows = rows.encode_classes(classes)
            if communicator.rank_count == 1 or rows.row_weights.any():
                source = ArraySource(rows, intercept)
        elif scan is not None:
            source = load_scanned_rows(stream, scan, classes, intercept)
    if folds is not None and len(set(communicator.gather_results(lambda: y is None))) > 1:
        raise ValueError("To cross-validate, all ranks must pass arrays, or all must pass batches.")
    if folds is not None and rows is not None:
        local_folds = build_folds(folds, seed, rows, communicator, groups)
        if isinstance(source, ArraySource):
            source.set_folds(local_folds)
    if communicator.rank_count > 1:
        source = DistributedSource(communicator, source, ArraySpec.from_array(X))
    if source is None:
        raise ValueError("The batches or Moments contain no rows, or their weights are all zero.")
    if y is None and settings.feature_names is not None:
        _validate_name_count(settings.feature_names, source.feature_count)
        source.metadata = replace(source.metadata, feature_names=settings.feature_names)
    if folds is not None:
        validate_fold_weights(source.fold_weights, is_hashed=y is None)
    return source


def load_rows(X: Any, y: Any, settings: Settings, encodes_table: bool = True) -> ValidatedRows:
    """Validate arrays, with the options `missing` and `feature_names`."""
    encoding, library, names = None, None, settings.feature_names
    if is_table(X):
        X = to_eager_frame(X)
        library = str(X.implementation)
    if library and names is not None:
        raise ValueError("feature_names is for arrays. X is a table, so rename its columns.")
    if library and encodes_table:
        X = drop_pandas_index(X)
        weights = settings.weights
        weights = None if weights is None else validate_weights(weights, len(X))
        X, encoding = encode_training_table(X, weights, settings.missing is not None)
        names = tuple(encoding.feature_names) if encoding else None
    elif settings.missing is not None:
        raise ValueError(
            "missing needs X as one table, passed to a fitting function in one process. For any "
            "other input, fill the missing values beforehand."
        )
    rows = assign_device(settings.validate_rows(X, y), settings.device)
    if names is not None:
        _validate_name_count(names, rows.X.shape[1])
    elif not library:
        return rows
    names = names or rows.metadata.feature_names
    return rows.update_metadata(feature_names=names, encoding=encoding, table_library=library)


def _validate_name_count(names: FeatureNames, feature_count: int) -> None:
    if len(names) != feature_count:
        raise ValueError(
            f"feature_names has {len(names)} names, but X has {feature_count} columns."
        )


def _validate_stream_arguments(X: Any, settings: Settings) -> None:
    if hasattr(X, "shape") or not isinstance(X, Iterable):
        raise ValueError("The target is missing. It may be omitted only if X yields batches.")
    if settings.weights is not None:
        raise ValueError("With batches, weights go in each batch: (X, weights, target).")
    if settings.offset is not None:
        raise ValueError(
            "With batches, offset goes in each batch: a dict of 'data', 'target' and 'offset'."
        )


def _load_moments(moments: Moments, settings: Settings, folds: Any) -> DataSource | None:
    if settings.family != "gaussian":
        raise ValueError(
            f"Moments determine only the Gaussian loss. For family={settings.family!r}, pass the "
            "rows as arrays or batches."
        )
    if settings.weights is not None:
        raise ValueError("With Moments, pass weights to Moments.update.")
    if settings.offset is not None:
        raise ValueError("With Moments, pass y − offset to Moments.update.")
    if folds is not None:
        raise ValueError("A single Moments has no folds. Cross-validate on the batches instead.")
    if moments._model is None:
        return None
    device = settings.device if settings.device and is_accelerator(settings.device) else None
    return MomentsSource({0: moments._model}, 1, moments._metadata, device)
