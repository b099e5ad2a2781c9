"""Checks on arguments, files, progress bars, threads, forks and the limits of the process."""
