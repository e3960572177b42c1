"""The first pass over a stream of batches, which decides what of it is kept in memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from spectre.data.batches import BatchStream, Chunk, merge_chunks
from spectre.data.folds import Folds
from spectre.data.sources import (
    OUT_OF_CORE_CHUNK_SIZE,
    ArraySource,
    DataSource,
    MomentsSource,
    StreamSource,
)
from spectre.inputs.placement import copy_rows_to_host
from spectre.inputs.quadratic_models import build_gram_model, build_validated_model
from spectre.inputs.rows import InputMetadata, ValidatedRows
from spectre.inputs.sparse import is_sparse
from spectre.inputs.targets import Labels
from spectre.inputs.tensors import copy_values, count_elements, is_on_device
from spectre.matrix.device_storage import move_to_device
from spectre.runtime import devices, progress
from spectre.runtime.memory import fits_in_memory
from spectre.runtime.threads import limit_blas_threads, map_pipelined
from spectre.subproblem.gram_model import GramModel
from spectre.subproblem.statistics import SummaryStatistics

# Batches are merged to at least this many elements, because BLAS is slow on small matrices.
_MIN_CHUNK_SIZE = 2**22
# Merging and solving allocate this many p × p matrices, in addition to two for each fold.
_WORKSPACE_MATRIX_COUNT = 4
# Rows are kept while this multiple of their size is available. Merging them takes one more copy.
_ROW_MEMORY_FACTOR = 3


class RowScan(NamedTuple):
    """The result of a pass for a task that needs rows, and not their moments."""

    chunk: Chunk | None
    """All rows, if they fit in memory."""
    labels: list[Labels]
    """The distinct labels of each chunk, for a classification family."""
    has_rows: bool


def scan_rows(stream: BatchStream) -> RowScan:
    """Keep the rows on their accelerator while they fit there, and then while the host has room."""
    chunks: list[Chunk] | None = []
    labels, byte_count = [], 0.0
    for chunk in stream.iterate_chunks(lambda _: _MIN_CHUNK_SIZE, lambda _: False):
        rows = chunk.rows
        progress.advance_progress(len(rows.y))
        byte_count += (
            count_elements(rows.X) * rows.X.dtype.itemsize + rows.y.nbytes + 16 * len(rows.y)
        )
        if stream.family.is_classification:
            labels.append(rows.find_labels())
        if chunks is not None and rows.device and stream.keeps_on_device and not is_sparse(rows.X):
            # Merging the chunks takes as much memory again.
            if byte_count <= devices.get_free_bytes(rows.device):
                if not (chunk.is_remainder or is_on_device(rows.X)):
                    chunk = Chunk(
                        replace(rows, X=move_to_device(rows.X, rows.device)), chunk.fold_ids
                    )
                chunks.append(_copy_if_borrowed(chunk))
                continue
            stream.keeps_on_device = False
            if fits_in_memory(_ROW_MEMORY_FACTOR * byte_count):
                chunks = list(map(_copy_to_host, chunks))
        if chunks is not None and fits_in_memory(_ROW_MEMORY_FACTOR * byte_count):
            chunks.append(_copy_if_borrowed(_copy_to_host(chunk)))
        elif stream.is_one_shot:
            raise _build_one_shot_error("The rows do not fit in memory, so")
        else:
            chunks = None
    stream.keeps_on_device = True
    return RowScan(merge_chunks(chunks, True) if chunks else None, labels, byte_count > 0)


def _copy_if_borrowed(chunk: Chunk) -> Chunk:
    rows = chunk.rows
    return chunk._replace(rows=replace(rows, X=copy_values(rows.X))) if chunk.is_borrowed else chunk


def _copy_to_host(chunk: Chunk) -> Chunk:
    return chunk._replace(rows=copy_rows_to_host(chunk.rows, chunk.rows.device))


def load_scanned_rows(
    stream: BatchStream, scan: RowScan, classes: Labels | None, intercept: bool
) -> DataSource | None:
    """Return the rows in memory, or else a source that reads `stream` for every sum."""
    if scan.chunk is not None:
        chunk = scan.chunk._replace(rows=scan.chunk.rows.encode_classes(classes))
        return _build_array_source(chunk, stream, intercept)
    if not scan.has_rows:
        return None
    metadata: list[InputMetadata] = []

    def encode_chunk(chunk: Chunk) -> Chunk:
        rows = chunk.rows.encode_classes(classes)
        metadata[:] = [rows.metadata]
        return chunk._replace(rows=rows)

    chunks = stream.iterate_chunks(lambda _: OUT_OF_CORE_CHUNK_SIZE, lambda _: True)
    statistics = _sum_by_fold(map(encode_chunk, chunks), _compute_statistics)
    return StreamSource(stream, statistics, metadata[0])


def _build_array_source(chunk: Chunk, stream: BatchStream, intercept: bool) -> ArraySource:
    folds = Folds.from_fold_ids(chunk.fold_ids, stream.fold_count, chunk.rows)
    return ArraySource(chunk.rows, intercept, folds)


def _compute_statistics(rows: ValidatedRows) -> SummaryStatistics:
    return build_validated_model(rows, True).statistics


def _build_one_shot_error(cause: str) -> ValueError:
    return ValueError(
        f"{cause} the data must be read several times, but X is an iterator, which can be read "
        "only once. Pass a DataLoader, a list, or any object whose __iter__ restarts from the "
        "first batch."
    )


def load_moments(stream: BatchStream, intercept: bool) -> DataSource | None:
    """Read `stream` once, and return None if it has no rows.

    Store the rows if they fit in one chunk; otherwise each fold's Gram matrix if those fit in
    memory; otherwise only summary statistics, so that the solver must read the stream again.
    """

    @cache
    def is_out_of_core(feature_count: int) -> bool:
        matrix_count = 2 * stream.fold_count + _WORKSPACE_MATRIX_COUNT
        return not fits_in_memory(2 * 8.0 * matrix_count * feature_count**2)

    def get_chunk_size(feature_count: int) -> int:
        if is_out_of_core(feature_count):
            return OUT_OF_CORE_CHUNK_SIZE
        return max(feature_count**2, _MIN_CHUNK_SIZE)

    chunks = stream.iterate_chunks(get_chunk_size, is_out_of_core, is_loading=True)
    if (first_chunk := next(chunks, None)) is None:
        return None
    metadata, feature_count = first_chunk.rows.metadata, first_chunk.rows.X.shape[1]
    device = first_chunk.rows.device
    if first_chunk.is_remainder:
        return _build_array_source(first_chunk, stream, intercept)
    if is_out_of_core(feature_count) and stream.is_one_shot:
        raise _build_one_shot_error(f"With {feature_count:,} features")
    # An exhausted list iterator releases its list, which frees the first chunk.
    chunks = chain(iter([first_chunk]), chunks)
    del first_chunk
    if is_out_of_core(feature_count):
        statistics = _sum_by_fold(chunks, _compute_statistics)
        return StreamSource(stream, statistics, metadata)
    models = _sum_by_fold(chunks, build_gram_model)
    return MomentsSource(models, stream.fold_count, metadata, device)


def _sum_by_fold[Summary: (SummaryStatistics, GramModel)](
    chunks: Iterator[Chunk], summarize_rows: Callable[[ValidatedRows], Summary]
) -> dict[int, Summary]:
    """Return the sum over chunks of `summarize_rows`, for each fold of positive weight."""

    def summarize_chunk(chunk: Chunk) -> dict[int, Summary]:
        rows, summaries = chunk.rows, {}
        for fold in np.flatnonzero(np.bincount(chunk.fold_ids, rows.row_weights)).tolist():
            indices = np.flatnonzero(chunk.fold_ids == fold)
            summaries[fold] = summarize_rows(
                rows if len(indices) == len(rows.y) else rows.select_rows(indices)
            )
        return summaries

    def report_progress(chunk: Chunk) -> Chunk:
        progress.advance_progress(len(chunk.fold_ids))
        return chunk

    def can_defer(chunk: Chunk) -> bool:
        return not chunk.is_borrowed and count_elements(chunk.rows.X) < 2 * _MIN_CHUNK_SIZE

    totals: dict[int, Summary] = {}
    with limit_blas_threads():
        for summaries in map_pipelined(summarize_chunk, map(report_progress, chunks), can_defer):
            for fold, summary in summaries.items():
                totals[fold] = totals[fold] + summary if fold in totals else summary
    return dict(sorted(totals.items()))
