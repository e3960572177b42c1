"""One pass over every row that a `DataLoader`'s sampler can draw, regardless of the epoch."""

import copy
import sys
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeGuard, cast

import numpy as np
lazy import torch
lazy from scipy.optimize import brentq
lazy from torch.utils import data as torch_data

from spectre.runtime.types import FloatArray, IndexArray

# A custom sampler is assumed to have a fixed set of rows if this many epochs draw the same ones.
_TRIAL_EPOCH_COUNT = 3
# For x at least this large, 1 − exp(−exp(x)) is 1 in float64.
_MAX_LOG_RATE = 4.0


@dataclass(frozen=True)
class TruncatedLoader:
    """A loader of which each epoch reads only the first `batch_count` batches."""

    loader: Iterable[Any]
    batch_count: int

    def __iter__(self) -> Iterator[Any]:
        return islice(self.loader, self.batch_count)


def build_single_pass_loader(
    loader: Iterable[Any], rank_count: int = 1
) -> tuple[Iterable[Any], Iterable[FloatArray] | None]:
    """Return a loader that yields each row once, and each batch's sampler weights or None.

    With a distributed sampler over `rank_count` ranks, yield only this rank's rows, without
    padding. Return anything other than a `DataLoader` unchanged.
    """
    batch_limit = None
    if isinstance(loader, TruncatedLoader) and has_sampler(loader.loader):
        if _has_fixed_prefix(loader):
            return loader, None
        batch_limit, loader = loader.batch_count, loader.loader
    if not _is_data_loader(loader):
        return loader, None
    # A copy preserves a subclass's behavior. `vars` bypasses DataLoader's ban on assignment.
    loader_copy = copy.copy(loader)
    vars(loader_copy).update(drop_last=False, persistent_workers=False, in_order=True)
    if not has_sampler(loader):
        if loader.batch_size is not None:
            vars(loader_copy)["batch_sampler"] = torch_data.BatchSampler(
                loader.sampler, loader.batch_size, drop_last=False
            )
        return loader_copy, None
    attribute_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler, batch_size = getattr(loader, attribute_name), None
    if _iterates_like(sampler, torch_data.BatchSampler):
        sampler, batch_size = sampler.sampler, sampler.batch_size
    if (
        rank_count > 1
        and isinstance(sampler, torch_data.DistributedSampler)
        and sampler.num_replicas == rank_count
    ):
        # Lightning distributes a custom sampler by wrapping it as a DistributedSampler's dataset.
        wrapped_sampler = getattr(sampler.dataset, "_sampler", None)
        keys, weights, sampler_batch_size = _list_drawable_keys(
            wrapped_sampler or torch_data.SequentialSampler(cast(Sized, sampler.dataset))
        )
        local_slice = slice(sampler.rank, None, rank_count)
        keys, weights = keys[local_slice], None if weights is None else weights[local_slice]
    else:
        max_draws = batch_limit and batch_limit * (batch_size or 1)
        keys, weights, sampler_batch_size = _list_drawable_keys(sampler, max_draws)
    batch_size = batch_size or sampler_batch_size
    step = batch_size or 1
    batch_slices = [slice(start, start + step) for start in range(0, len(keys), step)]
    vars(loader_copy)[attribute_name] = (
        _FixedBatchSampler(keys, batch_slices) if batch_size else keys.tolist()
    )
    if weights is None:
        return loader_copy, None
    return loader_copy, [weights[batch_slice] for batch_slice in batch_slices]


def has_sampler(loader: Any) -> bool:
    """Return whether `loader` is a `DataLoader` whose rows are selected by a sampler."""
    return _is_data_loader(loader) and not isinstance(loader.dataset, torch_data.IterableDataset)


def _is_data_loader(loader: Any) -> TypeGuard[torch_data.DataLoader[Any]]:
    """Return whether `loader` is a `DataLoader`, without importing torch."""
    return "torch.utils.data" in sys.modules and isinstance(loader, torch_data.DataLoader)


def _has_fixed_prefix(truncated: TruncatedLoader) -> bool:
    """Return whether every epoch draws the same rows in its first `batch_count` batches."""
    loader: Any = truncated.loader
    key_sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = getattr(key_sampler, "sampler", key_sampler)
    if _iterates_like(sampler, torch_data.DistributedSampler):
        return not sampler.shuffle
    random_types = (
        torch_data.RandomSampler,
        torch_data.SubsetRandomSampler,
        torch_data.WeightedRandomSampler,
    )
    if isinstance(sampler, (*random_types, Iterator)) or hasattr(sampler, "set_epoch"):
        return False
    return _count_repeatable_draws(TruncatedLoader(key_sampler, truncated.batch_count)) is not None


def count_unpadded_rows(loader: Any) -> float:
    """Return how many rows `loader` yields on this rank before distributed padding begins."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))
    if not isinstance(sampler, torch_data.DistributedSampler):
        return np.inf
    return len(range(sampler.rank, len(cast(Sized, sampler.dataset)), sampler.num_replicas))


class _FixedBatchSampler:
    """Batches of `keys`, converted lazily because Python integers take four times the memory."""

    def __init__(self, keys: IndexArray, batch_slices: list[slice]) -> None:
        self._keys, self._batch_slices = keys, batch_slices

    def __len__(self) -> int:
        return len(self._batch_slices)

    def __iter__(self) -> Iterator[list[int]]:
        return (self._keys[batch_slice].tolist() for batch_slice in self._batch_slices)


def _iterates_like(sampler: Any, sampler_type: Any) -> bool:
    """Return whether `sampler` is a `sampler_type` that does not override `__iter__`."""
    return isinstance(sampler, sampler_type) and type(sampler).__iter__ is sampler_type.__iter__


def _list_drawable_keys(
    sampler: Any, max_draws: int | None = None
) -> tuple[IndexArray, FloatArray | None, int | None]:
    """Return the keys that `sampler` can draw, their weights, and its batch size if it has one.

    A weight is the expected draw count in one epoch, which ends after `max_draws` draws if that
    is given. The weights are None if they are all equal.
    """
    if _iterates_like(sampler, torch_data.SequentialSampler) or _iterates_like(
        sampler, torch_data.RandomSampler
    ):
        return np.arange(len(sampler.data_source)), None, None
    if _iterates_like(sampler, torch_data.WeightedRandomSampler):
        weights = sampler.weights.numpy(force=True)
        keys = np.flatnonzero(weights)
        probabilities = weights[keys] / weights.sum()
        draw_count = min(sampler.num_samples, max_draws or sampler.num_samples)
        if sampler.replacement:
            return keys, draw_count * probabilities, None
        if draw_count < len(keys):
            return keys, _estimate_inclusion_probabilities(probabilities, draw_count), None
        sampler = list(islice(sampler, draw_count))  # torch pads with rows of zero weight.
    if _iterates_like(sampler, torch_data.DistributedSampler) and sampler.shuffle:
        return np.arange(len(sampler.dataset)), None, None
    remedy = "Select the rows with a Subset, SubsetRandomSampler or WeightedRandomSampler."
    if isinstance(sampler, Iterator) or not isinstance(sampler, Sized):
        raise ValueError(f"The sampler has no length, so its rows cannot be listed. {remedy}")
    if (draws := _count_repeatable_draws(sampler)) is None:
        raise ValueError(
            f"{type(sampler).__name__} draws different rows in each epoch, so the rows that it "
            f"can draw are unknown. {remedy}"
        )
    keys, counts, batch_size = draws
    return keys, None if (counts == 1).all() else counts.astype(np.float64), batch_size


def _estimate_inclusion_probabilities(probabilities: FloatArray, draw_count: int) -> FloatArray:
    """Return each row's probability of being among `draw_count` draws without replacement.

    Such draws are the earliest of independent exponential arrivals with rates `probabilities`.
    Fixing the time `t` of the last one gives `1 − exp(−probabilities × t)`, with `t` such that
    the sum is `draw_count`. The relative error is of order `1 / draw_count`.
    """

    def compute_probabilities(log_time: float) -> FloatArray:
        log_rates = np.minimum(np.log(probabilities) + log_time, _MAX_LOG_RATE)
        result: FloatArray = -np.expm1(-np.exp(log_rates))
        return result

    log_time = brentq(
        lambda value: compute_probabilities(value).sum() - draw_count,
        np.log(draw_count / 2),
        _MAX_LOG_RATE - np.log(probabilities.min()),
    )
    return compute_probabilities(log_time)


def _count_repeatable_draws(sampler: Any) -> tuple[IndexArray, IndexArray, int | None] | None:
    """Return `_count_draws(sampler)`, or None if its keys or counts differ between passes."""
    with torch.random.fork_rng(devices=[]):
        first, *others = (_count_draws(sampler) for _ in range(_TRIAL_EPOCH_COUNT))
    return first if all(np.array_equal(first[:2], other[:2]) for other in others) else None


def _count_draws(sampler: Any) -> tuple[IndexArray, IndexArray, int | None]:
    """Return the distinct keys of one pass, their counts, and the batch size if there is one."""
    draws, batch_size = list(sampler), None
    if draws and np.ndim(draws[0]) > 0:
        batch_size = max(map(len, draws))
        draws = [key for batch in draws for key in batch]
    keys, counts = np.unique(draws, return_counts=True)
    return keys, counts, batch_size
