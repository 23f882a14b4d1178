"""Requests, from acceptance through their jobs to promotion and purge."""
