"""Tune 200 penalty factors by gradient descent on a validation loss."""

import torch

import spectre

torch.manual_seed(0)
X = torch.randn(3000, 200, dtype=torch.float64)
y = X[:, :10].sum(dim=1) + torch.randn(3000)
train, validation, test = slice(0, 100), slice(100, 1000), slice(1000, None)


def compute_mse(fit, rows):
    return (fit.predict(X[rows]) - y[rows]).square().mean()


fit = spectre.cross_validate(X[train], y[train], l1_ratio=0.9).best
initial_mse, alpha = compute_mse(fit, test), fit.alpha

log_factors = torch.zeros(200, dtype=torch.float64, requires_grad=True)
optimizer = torch.optim.Adam([log_factors], lr=0.1)
for _ in range(50):
    factors = log_factors.exp()
    fit = spectre.fit(X[train], y[train], alpha, l1_ratio=0.9, penalty_factor=factors, start=fit)
    optimizer.zero_grad()
    compute_mse(fit, validation).backward()
    optimizer.step()

tuned_mse = compute_mse(fit, test)
print(f"Test MSE: {initial_mse:.2f} with equal penalty factors, {tuned_mse:.2f} with tuned factors")
assert tuned_mse < 0.8 * initial_mse
