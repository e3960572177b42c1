"""Train a small network through a sparse linear head that is solved exactly at each step."""

import torch
from torch import nn

import spectre

torch.manual_seed(0)
X = torch.randn(1200, 4)
y = torch.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * torch.randn(1200)
train, test = slice(0, 800), slice(800, None)

network = nn.Sequential(nn.Linear(4, 64), nn.Tanh())
optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
head, test_scores = None, []
for _ in range(200):
    features = network(X[train])
    head = spectre.fit(features, y[train], 0.01, l1_ratio=0.9, standardize=True, start=head)
    test_scores.append(head.score(network(X[test]), y[test]))
    optimizer.zero_grad()
    (head.predict(features) - y[train]).square().mean().backward()
    optimizer.step()

print(f"Held-out R²: {test_scores[0]:.2f} before training, {test_scores[-1]:.2f} after")
print(f"Selected units: {len(head.support)} of 64")
assert test_scores[-1] > 0.9 > test_scores[0]
