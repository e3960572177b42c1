"""Validation and conversion of user input, done once at the public entry points."""
