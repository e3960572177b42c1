"""The exact solve covers the rows that a sampler can draw, each once, and no others."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils import data

import spectre
from spectre.data.samplers import TruncatedLoader, build_single_pass_loader
from tests.oracle import make_regression

X, Y = make_regression(53, 5)
SUBSET = list(range(3, 53, 2))
SAMPLER_WEIGHTS = np.arange(53) % 3


class RecordingDataset(data.Dataset):
    def __init__(self):
        self.loaded_keys = []

    def __len__(self):
        return 53

    def __getitem__(self, key):
        self.loaded_keys.extend(np.atleast_1d(key).tolist())
        return X[key], Y[key]


class ShuffledSubsetSampler(data.Sampler):
    def __init__(self, draw_count):
        self.draw_count = draw_count

    def __len__(self):
        return self.draw_count

    def __iter__(self):
        return (SUBSET[index] for index in torch.randperm(len(SUBSET))[: self.draw_count])


UNIT_WEIGHTS, SUBSET_MASK = np.ones(53), np.isin(np.arange(53), SUBSET)
LOADER_CASES = {
    "shuffle": ({"batch_size": 8, "shuffle": True, "drop_last": True}, UNIT_WEIGHTS),
    "replacement": (
        {"sampler": data.RandomSampler(range(53), True, 10), "batch_size": 4},
        UNIT_WEIGHTS,
    ),
    "subset": (
        {"sampler": data.SubsetRandomSampler(SUBSET), "batch_size": 8, "drop_last": True},
        SUBSET_MASK,
    ),
    "list with repeats": (
        {"sampler": SUBSET + SUBSET[:4], "batch_size": 8},
        np.bincount(SUBSET + SUBSET[:4], minlength=53),
    ),
    "custom": ({"sampler": ShuffledSubsetSampler(len(SUBSET)), "batch_size": 8}, SUBSET_MASK),
    "weighted": (
        {"sampler": data.WeightedRandomSampler(SAMPLER_WEIGHTS, 10), "batch_size": 8},
        SAMPLER_WEIGHTS,
    ),
    "batch sampler": ({"batch_sampler": data.BatchSampler(SUBSET, 7, True)}, SUBSET_MASK),
    "listed batches": (
        {"batch_sampler": [SUBSET[:20], SUBSET[15:]]},
        np.bincount(SUBSET[:20] + SUBSET[15:], minlength=53),
    ),
    "weighted permutation": (
        {"sampler": data.WeightedRandomSampler(SAMPLER_WEIGHTS + 1, 53, False), "batch_size": 8},
        UNIT_WEIGHTS,
    ),
    "weighted permutation of a subset": (
        {"sampler": data.WeightedRandomSampler(SAMPLER_WEIGHTS, 35, False), "batch_size": 8},
        SAMPLER_WEIGHTS > 0,
    ),
    "batch sampler as sampler": (
        {"sampler": data.BatchSampler(SUBSET, 7, True), "batch_size": None},
        SUBSET_MASK,
    ),
    "distributed": (
        {"sampler": data.DistributedSampler(range(53), 2, 1), "batch_size": 8},
        UNIT_WEIGHTS,
    ),
}


@pytest.mark.parametrize("name", LOADER_CASES)
def test_fit_reads_each_drawable_row_once_with_its_sampler_weight(name):
    options, weights = LOADER_CASES[name]
    dataset = RecordingDataset()
    loader = data.DataLoader(dataset, **options)
    batch_count = len(loader)
    assert_allclose(
        spectre.fit(loader, alpha=0.1).coef, spectre.fit(X, Y, 0.1, weights=weights).coef
    )
    assert sorted(dataset.loaded_keys) == np.flatnonzero(weights).tolist()
    assert len(loader) == batch_count


def test_fit_rejects_sampler_whose_rows_vary_by_epoch():
    with pytest.raises(ValueError, match="different rows in each epoch"):
        spectre.fit(data.DataLoader(RecordingDataset(), 4, sampler=ShuffledSubsetSampler(5)))


def test_fit_ignores_drop_last_for_iterable_dataset():
    class StreamDataset(data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    loader = data.DataLoader(StreamDataset(), 8, drop_last=True)
    assert_allclose(spectre.fit(loader, alpha=0.1).coef, spectre.fit(X, Y, 0.1).coef)


def test_fit_preserves_loader_subclass_and_its_persistent_workers():
    class DoublingLoader(data.DataLoader):
        def __iter__(self):
            return ((2 * batch_X, batch_y) for batch_X, batch_y in super().__iter__())

    dataset = data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = DoublingLoader(dataset, 8, drop_last=True, num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 6
    assert_allclose(spectre.fit(loader, alpha=0.1).coef, spectre.fit(2 * X, Y, 0.1).coef)
    assert len(list(loader)) == 6


@pytest.mark.parametrize("is_truncated", [False, True])
def test_partial_draw_without_replacement_is_weighted_by_inclusion_probability(is_truncated):
    weights = torch.logspace(-2, 1, 53, dtype=torch.float64)
    sampler = data.WeightedRandomSampler(weights, 53 if is_truncated else 24, replacement=False)
    loader = data.DataLoader(RecordingDataset(), 8, sampler=sampler)
    _, batch_weights = build_single_pass_loader(
        TruncatedLoader(loader, 3) if is_truncated else loader
    )
    generator = torch.Generator().manual_seed(0)
    draws = torch.multinomial(weights.expand(40_000, -1), 24, generator=generator)
    assert_allclose(np.concatenate(batch_weights), draws.flatten().bincount() / 40_000, atol=0.02)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, slice(8)),
        ({"sampler": SUBSET}, SUBSET[:8]),
        ({"shuffle": True}, slice(None)),
        ({"sampler": ShuffledSubsetSampler(len(SUBSET))}, SUBSET),
        ({"sampler": data.DistributedSampler(range(53), 1, 0)}, slice(None)),
    ],
)
def test_truncated_loader_covers_every_row_that_can_reach_its_prefix(options, rows):
    loader = TruncatedLoader(data.DataLoader(RecordingDataset(), 8, **options), 1)
    assert_allclose(spectre.fit(loader, alpha=0.1).coef, spectre.fit(X[rows], Y[rows], 0.1).coef)


@pytest.mark.parametrize("weight_shape", [(13,), (13, 1), (13, 4), (13, 4, 1)])
def test_dict_batches_with_leading_dimensions_match_flat_rows(weight_shape):
    weights = np.random.default_rng(0).random(weight_shape)
    sampler_weights = np.arange(1.0, 14)
    items = [
        {"data": sequence, "weights": weight, "target": target, "id": 0}
        for sequence, weight, target in zip(
            X[:52].reshape(13, 4, 5), weights, Y[:52].reshape(13, 4), strict=True
        )
    ]
    loader = data.DataLoader(items, 4, sampler=data.WeightedRandomSampler(sampler_weights, 13))
    row_weights = np.broadcast_to(weights.reshape(13, -1) * sampler_weights[:, None], (13, 4))
    expected = spectre.fit(X[:52], Y[:52], 0.1, weights=row_weights.ravel())
    assert_allclose(spectre.fit(loader, alpha=0.1).coef, expected.coef)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"X": X, "y": Y}, r"keys are \['X', 'y'\]"),
        ({"data": X, "target": Y, "sample_weight": UNIT_WEIGHTS}, "optionally 'weights'"),
        ((np.ones((2, 3, 5)), np.ones((3, 2))), r"target must have shape \(2, 3\)"),
        ((np.ones((2, 3, 5)), np.ones(3), np.ones((2, 3))), r"weights must have shape \(2, 3\)"),
    ],
)
def test_malformed_batch_is_rejected(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        spectre.fit([batch])
