"""The baseline on a GPU: FISTA with restarts in float32, on all folds and alphas as one batch.

Coefficients are (folds, alphas, outputs, features), at `l1_ratio=0.5`. The multinomial loss has
the intercept as a last feature. Nothing here computes a certificate.
"""

import torch

# The elements of a block of linear predictors.
_BLOCK_SIZE = 2**28
_POWER_ITERATION_COUNT = 20


def _estimate_max_eigenvalue(multiply, vector):
    for _ in range(_POWER_ITERATION_COUNT):
        vector = multiply(vector / vector.norm(dim=-1, keepdim=True))
    return 1.02 * vector.norm(dim=-1).max()


def _build_gram_gradient(X, y, fold_count):
    """Return the gradient from the Gram matrices of all rows and of each training set."""
    parts = zip(X.chunk(fold_count or 1), y.chunk(fold_count or 1), strict=True)
    sums = [
        (a.T @ a, b.T @ a, a.sum(0), b.sum(0), torch.full((1, 1), len(a), device=X.device))
        for a, b in parts
    ]
    totals = [torch.stack(terms).sum(0, keepdim=True) for terms in zip(*sums, strict=True)]
    if fold_count:
        pairs = zip(totals, zip(*sums, strict=True), strict=True)
        totals = [torch.cat([total, total - torch.stack(terms)]) for total, terms in pairs]
    gram, products, x_sum, y_sum, count = totals
    x_mean = x_sum[:, None] / count
    gram = (gram - x_sum[..., None] * x_mean) / count
    products = ((products - y_sum[..., None] * x_mean) / count)[:, None]
    bound = _estimate_max_eigenvalue(lambda v: v @ gram, torch.ones_like(x_mean))
    return lambda coef: (coef.flatten(1, 2) @ gram).view(coef.shape) - products, bound


def _build_row_gradient(X, y, is_multinomial):
    X = X - X.mean(0)
    X, y = (
        (torch.nn.functional.pad(X, (0, 1), value=1), y) if is_multinomial else (X, y - y.mean(0))
    )
    bound = _estimate_max_eigenvalue(lambda v: X @ v @ X, torch.ones_like(X[0])) / len(X)

    def compute_gradient(coef):
        size, gradient = max(_BLOCK_SIZE // coef.shape[:3].numel(), 1), 0
        for block, target in zip(X.split(size), y.split(size), strict=True):
            residual = (block @ coef.flatten(0, 2).T).unflatten(1, coef.shape[1:3])
            if is_multinomial:
                residual = residual.softmax(dim=2)
                residual[torch.arange(len(block), device=X.device), :, target] -= 1
            else:
                residual -= target[:, None]
            gradient += residual.flatten(1).T @ block
        return gradient.view(coef.shape) / len(X)

    return compute_gradient, bound / 2 if is_multinomial else bound


def iterate_fista(X, y, alphas, fold_count=0):
    """Yield the coefficients after each step. An integer `y` (n,) holds class indices."""
    is_multinomial = not y.is_floating_point()
    if is_multinomial or 2 * len(X) < X.shape[1]:
        compute_gradient, bound = _build_row_gradient(X, y, is_multinomial)
    else:
        compute_gradient, bound = _build_gram_gradient(X, y, fold_count)
    output_count = int(y.max()) + 1 if is_multinomial else y.shape[1]
    shape = fold_count + 1, len(alphas), output_count, X.shape[1] + is_multinomial
    threshold = (alphas.float() / (2 * bound))[:, None, None].repeat(1, 1, shape[3])
    threshold[..., X.shape[1] :] = 0
    coef = search = X.new_zeros(shape)
    counts, lower, divisor = X.new_zeros((*shape[:3], 1)), -threshold, 1 + threshold
    axes = (2, 3) if is_multinomial else 3
    while True:
        moved = search - compute_gradient(search) / bound
        previous, coef = coef, (moved - moved.clamp(lower, threshold)) / divisor
        step = coef - previous
        counts = (counts + 1) * (((search - coef) * step).sum(axes, keepdim=True) <= 0)
        search = torch.addcmul(coef, counts / (counts + 3), step)
        yield coef
