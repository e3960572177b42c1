"""Fit a sparse classification probe that reads digits from a frozen network's activations."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import spectre


class ActivationLoader:
    """A re-iterable source of activations, computed one batch at a time to bound memory."""

    def __init__(self, network, loader):
        self.network, self.loader = network.eval(), loader

    def __iter__(self):
        for images, target in self.loader:
            with torch.no_grad():
                activations = self.network(images)
            yield activations, target


torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
labels = torch.tensor(digits.target)
network = nn.Sequential(  # Replace with a trained network.
    nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten()
)

loader = DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=128)
probe = spectre.cross_validate(
    ActivationLoader(network, loader),
    family="multinomial",
    l1_ratio=1,
    standardize=True,
    max_features=100,
).best

predictions = probe.predict(network(images[1400:]).detach())
accuracy = (predictions == labels[1400:]).float().mean()
print(f"{probe}\nHeld-out accuracy: {accuracy:.3f}")
assert accuracy > 0.8
