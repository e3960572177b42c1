"""The command line interface: `spectre fit` and `spectre predict`."""
