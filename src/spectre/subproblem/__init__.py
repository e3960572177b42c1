"""Quadratic models: the least-squares loss, as the solvers see it."""
