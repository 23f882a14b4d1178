"""Destroying what a promoted erasure has made obsolete."""
