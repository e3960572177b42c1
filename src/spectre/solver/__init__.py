"""The solvers. `problem.PenalizedProblem` is their interface, and `dispatch` selects methods."""
