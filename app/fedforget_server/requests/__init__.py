"""Unlearn requests, from acceptance to purge."""
