"""Batch formats, and the merging of a stream of batches into larger chunks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from math import prod
from typing import Any, NamedTuple

import numpy as np
lazy import torch

from spectre.data.hashing import compute_checksum, compute_row_hashes
from spectre.data.samplers import build_single_pass_loader
from spectre.families.base import Family
from spectre.families.gaussian import GAUSSIAN
from spectre.inputs.arrays import to_real_array
from spectre.inputs.placement import assign_device, copy_rows_to_host, should_use_device
from spectre.inputs.rows import ValidatedRows
from spectre.inputs.sparse import is_sparse, stack_sparse
from spectre.inputs.tensors import copy_values, count_elements, is_on_device, move_to_host
from spectre.matrix.device_storage import move_to_device
from spectre.runtime import devices
from spectre.runtime.distributed import Communicator
from spectre.runtime.threads import (
    get_thread_count,
    limit_blas_threads,
    raise_if_cancelled,
    run_parallel,
    split_range,
)
from spectre.runtime.types import FloatArray, IndexArray

# The device memory for each buffered element: in float64, with its merged copy and a working set.
_DEVICE_ELEMENT_BYTES = 20.0
# A batch of this many elements amortizes the overhead of a chunk, so merging would only copy it.
_MIN_UNMERGED_SIZE = 2**20


def unpack_batch(batch: Any) -> tuple[Any, Any, Any]:
    """Return `(X, weights, target)` from that triple, from `(X, target)` or from a dict."""
    if isinstance(batch, Mapping):
        _validate_keys(batch)
        batch = batch["data"], batch.get("weights"), batch["target"]
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        actual = f"{len(batch)} items" if isinstance(batch, tuple | list) else type(batch).__name__
        raise TypeError(
            f"A batch must be (X, target), (X, weights, target) or a dict, not {actual}."
        )
    X, weights, target = batch if len(batch) == 3 else (batch[0], None, batch[1])
    if target is None:
        raise ValueError("A batch needs a target, but it is None.")
    return X, weights, target


def get_batch_data(batch: Any) -> Any:
    """Return `X` from a batch that may have no target, or that is `X` itself."""
    if isinstance(batch, Mapping):
        _validate_keys(batch, required_keys=("data",))
        return batch["data"]
    return batch[0] if isinstance(batch, tuple | list) else batch


def _validate_keys(
    batch: Mapping[Any, Any], required_keys: tuple[str, ...] = ("data", "target")
) -> None:
    """Allow additional keys, except one such as `sample_weight` in place of `weights`."""
    has_misnamed_weights = "weights" not in batch and any("weight" in str(key) for key in batch)
    if has_misnamed_weights or any(key not in batch for key in required_keys):
        raise TypeError(
            "A batch must be (X, target), (X, weights, target), or a dict with the keys 'data', "
            f"'target' and optionally 'weights', but its keys are {list(batch)}."
        )


def flatten_rows(X: Any, weights: Any, target: Any) -> tuple[Any, Any, Any]:
    """Merge the leading dimensions of `X` (..., p) into one row dimension.

    `target` is (...) or (..., k). `weights` is (...), or has only the first of those dimensions,
    as with one weight for each sequence. A matrix `X` is returned unchanged.
    """
    if getattr(X, "ndim", 2) <= 2:
        return X, weights, target
    row_shape = tuple(X.shape[:-1])
    row_count, row_ndim = prod(row_shape), len(row_shape)
    target = target if hasattr(target, "reshape") else to_real_array("target", target)
    if tuple(target.shape[:row_ndim]) != row_shape or target.ndim > row_ndim + 1:
        raise ValueError(
            f"X has shape {tuple(X.shape)}, so the target must have shape {row_shape}, with an "
            f"optional last dimension for outputs, not {tuple(target.shape)}."
        )
    if weights is not None:
        weights = weights if hasattr(weights, "reshape") else to_real_array("weights", weights)
        shape = tuple(weights.shape)
        while len(shape) > 1 and shape[-1] == 1:
            shape = shape[:-1]
        if not shape or shape != row_shape[: len(shape)]:
            raise ValueError(
                f"X has shape {tuple(X.shape)}, so weights must have shape {row_shape} or "
                f"{row_shape[:1]}, not {tuple(weights.shape)}."
            )
        weights = weights.reshape(-1)[np.arange(row_count) // prod(row_shape[len(shape) :])]
    return (
        X.reshape(row_count, X.shape[-1]),
        weights,
        target.reshape(row_count, *target.shape[row_ndim:]),
    )


def identity(value: Any) -> Any:
    return value


class Chunk(NamedTuple):
    """Consecutive batches, concatenated."""

    rows: ValidatedRows
    fold_ids: IndexArray
    is_remainder: bool = False
    """Whether the stream ended before this chunk reached the requested size."""
    is_borrowed: bool = False
    """Whether `rows` may alias a buffer that the loader overwrites with its next batch."""


@dataclass
class BatchStream:
    """The rows of a loader, each assigned to a fold by a hash of its values and `seed`.

    `preprocess_batch` is applied to each batch before validation, and `transform_rows` after it.
    """

    loader: Iterable[Any]
    communicator: Communicator
    fold_count: int = 1
    seed: int = 0
    preprocess_batch: Callable[[Any], Any] = identity
    transform_rows: Callable[[ValidatedRows], ValidatedRows] = identity
    family: Family = GAUSSIAN
    reads_offset: bool = True
    """Whether the key "offset" of a dict is the offset of its rows."""
    device: str | None = None
    """The option `device`."""
    keeps_on_device: bool = field(default=True, init=False)
    """Whether dense batches that an accelerator is to read are buffered in its memory."""
    _checksum: int | None = field(default=None, init=False)

    @property
    def is_one_shot(self) -> bool:
        return isinstance(self.loader, Iterator)

    def iterate_chunks(
        self,
        get_chunk_size: Callable[[int], int],
        is_out_of_core: Callable[[int], bool],
        feature_indices: IndexArray | None = None,
        is_loading: bool = False,
    ) -> Iterator[Chunk]:
        """Yield one pass over `feature_indices`, in chunks of `get_chunk_size(p)` elements or more.

        If `is_out_of_core(p)`, raise ValueError when the rows differ from those of the last pass.
        With `is_loading`, the caller keeps a sole chunk, and otherwise only sums over the chunks.
        The first then takes as many dense rows as an accelerator can hold, and after it, without
        folds, a large batch is a chunk by itself.
        """
        buffered: list[Chunk] = []
        buffered_size, total_size, checksum, device_size = 0, 0, 0, 0.0
        uploader, may_be_sole = None, is_loading and self.fold_count == 1
        for rows in self._iterate_batches():
            if rows.device and not uploader and not is_sparse(rows.X):
                uploader = devices.Uploader(rows.device)
                if is_loading:
                    device_size = devices.get_free_bytes(rows.device) / _DEVICE_ELEMENT_BYTES
            feature_count, fold_ids = rows.X.shape[1], np.zeros(len(rows.y), np.int64)
            needs_hashes = self.fold_count > 1 or is_out_of_core(feature_count)
            if needs_hashes and not may_be_sole:
                fold_ids, checksum = self._hash_rows(rows, checksum)
            if feature_indices is not None:
                rows = replace(rows, X=_select_features(rows.X, feature_indices))
            size = count_elements(rows.X) + count_elements(rows.y)
            buffered_size, total_size = buffered_size + size, total_size + size
            is_large = (
                is_loading
                and self.fold_count == 1  # Folds would divide it into small parts.
                and total_size > buffered_size == size >= max(_MIN_UNMERGED_SIZE, feature_count**2)
                and not rows.device
            )
            if not is_large and buffered_size < max(get_chunk_size(feature_count), device_size):
                if is_sparse(rows.X):
                    X = rows.X.tocoo(copy=True)
                elif (
                    uploader
                    and self.keeps_on_device
                    and should_use_device(total_size)
                    and not is_on_device(rows.X)
                ):
                    X = uploader.upload_array(rows.X)
                else:  # Only a loader can overwrite a batch before it is merged.
                    X = rows.X if isinstance(self.loader, list | tuple) else copy_values(rows.X)
                buffered.append(Chunk(replace(rows, X=X, y=copy_values(rows.y)), fold_ids))
            else:
                buffered_size, device_size = 0, 0.0
                buffered.append(Chunk(rows, fold_ids))
                for index in range(len(buffered) if needs_hashes and may_be_sole else 0):
                    checksum = self._hash_rows(buffered[index].rows, checksum)[1]
                may_be_sole = False
                yield merge_chunks(buffered, is_remainder=False)
        if self._checksum not in (None, checksum):
            raise ValueError(
                "The batches changed between two passes, so the fit cannot be certified. Disable "
                "random augmentation and dropout, and also shuffling if a row's values depend on "
                "its batch; or write one pass to a memory-mapped array, and pass that as X."
            )
        self._checksum = checksum or None  # It is 0 if no row was hashed.
        if buffered:
            yield merge_chunks(buffered, is_remainder=True)

    def _hash_rows(self, rows: ValidatedRows, checksum: int) -> tuple[IndexArray, int]:
        """Return the fold of each row, and `checksum` plus that of `rows`."""
        hashes = compute_row_hashes(rows.X, move_to_host(rows.y), self.seed)
        fold_ids = (hashes % np.uint64(self.fold_count)).astype(np.int64)
        return fold_ids, (checksum + compute_checksum(hashes, rows.row_weights)) % 2**64

    def _iterate_batches(self) -> Iterator[ValidatedRows]:
        """Yield the validated batches, except those whose weights are all zero."""
        batches, weights_by_batch = build_single_pass_loader(
            self.loader, self.communicator.rank_count
        )
        all_sampler_weights: Iterable[FloatArray | float] = weights_by_batch or repeat(1.0)
        weighted_batches = zip(batches, all_sampler_weights, strict=False)
        first_counts, feature_names, has_offset, device = None, None, None, self.device
        for batch_index, (batch, sampler_weights) in enumerate(weighted_batches):
            raise_if_cancelled()
            try:
                batch = self.preprocess_batch(batch)
                X, weights, target = unpack_batch(batch)
                offset = (
                    batch.get("offset")
                    if self.reads_offset and isinstance(batch, Mapping)
                    else None
                )
                if offset is not None:
                    offset = flatten_rows(X, None, offset)[2]
                if np.size(sampler_weights) > 1 and getattr(X, "ndim", 2) > 2:
                    sampler_weights = np.repeat(sampler_weights, prod(X.shape[1:-1]))
                X, weights, target = flatten_rows(X, weights, target)
                rows = ValidatedRows.from_arrays(
                    X, target, weights, feature_names, self.family, offset
                )
                # The first batch selects the device of all others.
                is_host = first_counts is not None and not device
                rows = copy_rows_to_host(rows, None) if is_host else assign_device(rows, device)
                device, metadata = rows.device, rows.metadata
                rows.validate_finite()
                feature_names = feature_names or metadata.feature_names
                column_counts = rows.X.shape[1], rows.y.shape[1]
                first_counts = first_counts or column_counts
                if column_counts != first_counts:
                    raise ValueError(
                        f"It has {column_counts[0]} columns and {column_counts[1]} outputs, "
                        f"but the first had {first_counts[0]} and {first_counts[1]}."
                    )
                has_offset = metadata.target_spec.has_offset if has_offset is None else has_offset
                if has_offset != metadata.target_spec.has_offset:
                    raise ValueError("Either every batch or no batch must have an offset.")
                rows = self.transform_rows(rows)
            except (TypeError, ValueError) as error:
                error.args = (f"In batch {batch_index}: {error}",)
                raise
            if (weights := sampler_weights * rows.row_weights).any():
                yield replace(rows, weights=weights)


def _select_features(X: Any, feature_indices: IndexArray) -> Any:
    return X.take(feature_indices, axis=1) if isinstance(X, np.ndarray) else X[:, feature_indices]


def _concatenate_dense(arrays: list[Any], device: str | None) -> Any:
    """Return one array, or a tensor on `device` if any of `arrays` is a tensor."""
    if len(arrays) == 1:
        return arrays[0]
    if not any(map(is_on_device, arrays)):
        is_large = sum(array.size for array in arrays) >= _MIN_UNMERGED_SIZE
        return _concatenate_in_parallel(arrays) if is_large else np.concatenate(arrays)
    # Promotion from integers to float32, which torch would choose, could round them.
    tensors = [move_to_device(array, device) for array in arrays]
    is_mixed = len({tensor.dtype for tensor in tensors}) > 1
    return torch.cat([tensor.double() if is_mixed else tensor for tensor in tensors])


@limit_blas_threads()
def _concatenate_in_parallel(arrays: list[Any]) -> Any:
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    result = np.empty(shape, np.result_type(*{array.dtype for array in arrays}))
    parts = split_range(len(arrays), get_thread_count(result.size))
    starts = np.cumsum([0, *map(len, arrays)])

    def copy_part(part: slice) -> None:
        np.concatenate(arrays[part], out=result[starts[part.start] : starts[part.stop]])

    run_parallel(copy_part, parts, result.size)
    return result


def merge_chunks(buffered: list[Chunk], is_remainder: bool) -> Chunk:
    """Concatenate and clear `buffered`. A single dense `X` is not copied."""
    batches = [chunk.rows for chunk in buffered]
    fold_ids = np.concatenate([chunk.fold_ids for chunk in buffered])
    buffered.clear()
    matrices, device = [rows.X for rows in batches], batches[0].device
    if any(map(is_sparse, matrices)):
        X = stack_sparse(list(map(move_to_host, matrices)))
    else:
        X = _concatenate_dense(matrices, device)
    targets = [rows.y if is_on_device(X) else move_to_host(rows.y) for rows in batches]
    y = _concatenate_dense(targets, device) if len(targets) > 1 else copy_values(targets[0])
    weights = np.concatenate([rows.row_weights for rows in batches])
    is_borrowed = len(batches) == 1 and not is_remainder
    offsets = [rows.offset for rows in batches if rows.offset is not None]
    rows = ValidatedRows(
        X,
        y,
        weights,
        batches[0].metadata,
        np.concatenate(offsets) if offsets else None,
        device=device,
    )
    return Chunk(rows, fold_ids, is_remainder, is_borrowed)
