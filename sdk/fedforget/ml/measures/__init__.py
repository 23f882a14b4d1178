"""Scores and their intervals, computed at sites and at the worker."""
