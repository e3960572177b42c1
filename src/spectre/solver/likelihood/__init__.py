"""The proximal Newton solver, for every family but the Gaussian."""
