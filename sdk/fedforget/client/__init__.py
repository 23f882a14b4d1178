"""Handles on the service, its models and its requests."""
