"""Row hashes that depend only on the values, not on their dtype, storage format or batch."""

from functools import lru_cache
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
lazy import torch

from spectre.inputs.sparse import is_sparse
from spectre.inputs.tensors import is_on_device
from spectre.matrix.device_storage import copy_to_device
from spectre.matrix.dtype_conversion import get_working_dtype
from spectre.runtime.jit import kernel

Hashes = NDArray[np.uint64]


def compute_row_hashes(X: Any, y: Any, seed: int) -> Hashes:
    """Return the hashes (n,) of the rows of `X` (n, p), as from `to_matrix`, and `y` (n, k)."""
    if y.dtype.kind not in "biuf":
        labels, indices = np.unique(y, return_inverse=True)
        y = np.array([crc32(str(label).encode()) for label in labels.tolist()], np.int64)[indices]
    keys = _generate_keys(X.shape[1] + y.shape[1] + 1, seed)
    hashes: Hashes = _compute_keyed_sums(y.astype(np.float64), keys[X.shape[1] :]) + keys[-1]
    if is_sparse(X):
        entries = X.tocoo()
        np.add.at(hashes, entries.row, _hash_elements(entries.data) * keys[entries.col])
    elif is_on_device(X):
        hashes += _sum_keyed_tensor(X, keys)
    else:
        hashes += _compute_keyed_sums(X, keys)
    # The splitmix64 finalizer makes each bit of the hash depend on every bit of the sum.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return hashes


def compute_checksum(hashes: Hashes, weights: Any) -> int:
    """Return a checksum that is additive over rows, modulo 2⁶⁴. A row of zero weight adds 0."""
    return int((hashes * _hash_elements(weights)).sum())


@lru_cache(1)
def _generate_keys(key_count: int, seed: int) -> Hashes:
    return np.random.PCG64(seed).random_raw(key_count) | np.uint64(1)


def _hash_elements(vector: Any) -> Hashes:
    return _compute_keyed_sums(vector[:, None], np.ones(1, np.uint64))


def _compute_keyed_sums(values: Any, keys: Hashes) -> Hashes:
    values = np.ascontiguousarray(values, get_working_dtype(values.dtype)).view()
    values.flags.writeable = False  # Writable and read-only input then share one compiled kernel.
    return _sum_keyed_bits(values, keys)


def _sum_keyed_tensor(values: Any, keys: Hashes) -> Hashes:
    """Evaluate `_sum_keyed_bits` on a device, whose signed integers wrap to the same bits."""
    bits = (values.double() + 0.0).view(torch.int64)
    device_keys = copy_to_device(keys[: values.shape[1]].view(np.int64), values.device)
    sums = ((bits ^ ((bits >> 32) & 0xFFFFFFFF)) * device_keys).sum(dim=1)
    return np.asarray(sums.numpy(force=True)).view(np.uint64)


@kernel
def _sum_keyed_bits(values: Any, keys: Hashes) -> Hashes:
    """Return `Σⱼ (bᵢⱼ xor (bᵢⱼ >> 32)) × keys[j]`, where `b` is the float64 bits of `values`."""
    sums = np.empty(len(values), np.uint64)
    for i in range(len(values)):
        row, total = values[i], np.uint64(0)
        for j in range(len(row)):
            bits = np.float64(row[j]).view(np.uint64) if row[j] != 0 else np.uint64(0)
            total += (bits ^ (bits >> np.uint64(32))) * keys[j]
        sums[i] = total
    return sums
