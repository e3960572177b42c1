"""The solver of a quadratic loss under the sparse-group penalty, for every family."""
