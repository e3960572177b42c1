"""Implicit differentiation of a finished fit, independent of the solver."""
