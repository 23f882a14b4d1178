"""Registered models and their clients."""
