"""The methods for a penalized least-squares problem."""
