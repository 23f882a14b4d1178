"""Immutable weights, and their lineage."""
