"""Execution support: kernel compilation, threads, ranks, memory checks and progress bars."""
