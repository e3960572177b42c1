"""The training data of a running Trainer, in the form that the exact solve reads."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from hashlib import blake2b
from math import inf
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed

from spectre.data.batches import unpack_batch
from spectre.data.samplers import TruncatedLoader, build_single_pass_loader, has_sampler
from spectre.inputs.arrays import to_real_array
from spectre.parametric import private_api
from spectre.parametric.objective_check import build_unsolvable_error
from spectre.runtime.distributed import Communicator

# A stream that training did not exhaust is treated as infinite once it yields more than
# max(_MIN_BATCH_LIMIT, _BATCH_LIMIT_RATIO × trained batches). Higher limits delay that error.
_BATCH_LIMIT_RATIO, _MIN_BATCH_LIMIT = 10, 100_000


def get_process_group(trainer: Trainer) -> Any:
    return distributed.group.WORLD if trainer.world_size > 1 else None


def explain_unreadable_data(trainer: Trainer) -> str | None:
    """Return why the training data cannot be read in full, or None if it can."""
    loader: Any = trainer.train_dataloader
    if trainer.world_size > 1 and not isinstance(trainer.strategy, DDPStrategy):
        return "The strategy shards the layer across processes; use strategy='ddp'."
    if isinstance(loader, list | tuple | Mapping):
        return "There are several training loaders."
    if isinstance(loader, Iterator):
        return "The training data is an iterator, which can be read only once."
    if trainer.num_training_batches == inf and trainer.max_epochs == -1:
        return "The training data is a stream of unknown length, and max_epochs is not set."
    try:
        build_single_pass_loader(_apply_batch_limit(trainer), trainer.world_size)
    except ValueError as error:
        return str(error)
    return None


def get_training_batches(trainer: Trainer) -> Iterable[Any]:
    """Return a re-iterable source of the rows that training can draw."""
    loader: Any = trainer.train_dataloader
    batches = _apply_batch_limit(trainer)
    if has_sampler(loader):
        return batches
    if isinstance(batches, TruncatedLoader):
        # A stream has no sampler to inspect, so only a second pass shows whether it shuffles.
        with Communicator(get_process_group(trainer)).synchronize_errors():
            is_repeatable = _hash_targets(trainer, batches) == _hash_targets(trainer, batches)
        if is_repeatable:
            return batches
    elif trainer.current_epoch > 1 or trainer.is_last_batch:
        return batches
    if _get_length(loader) < inf:
        return loader  # type: ignore[no-any-return]
    trained_batch_count = private_api.get_total_batch_index(trainer)
    return _FiniteStream(loader, max(_MIN_BATCH_LIMIT, _BATCH_LIMIT_RATIO * trained_batch_count))


@dataclass(frozen=True)
class _FiniteStream:
    """A stream that raises an error if it has more than `max_batch_count` batches."""

    loader: Iterable[Any]
    max_batch_count: int

    def __iter__(self) -> Iterator[Any]:
        for index, batch in enumerate(build_single_pass_loader(self.loader)[0]):
            if index == self.max_batch_count:
                raise build_unsolvable_error(
                    f"The training stream has not ended after {index:,} batches."
                )
            yield batch


def _apply_batch_limit(trainer: Trainer) -> Iterable[Any]:
    loader: Any = trainer.train_dataloader
    if trainer.num_training_batches < _get_length(loader):
        return TruncatedLoader(loader, int(trainer.num_training_batches))
    return loader  # type: ignore[no-any-return]


def _get_length(loader: Any) -> float:
    try:
        return len(loader) if isinstance(loader, Sized) else inf
    except TypeError, NotImplementedError:  # A DataLoader has a length only if its data does.
        return inf


def _hash_targets(trainer: Trainer, batches: Iterable[Any]) -> bytes:
    digest = blake2b()
    for batch in batches:
        _, _, target = unpack_batch(private_api.prepare_training_batch(trainer, batch))
        digest.update(to_real_array("target", target).tobytes())
    return digest.digest()
