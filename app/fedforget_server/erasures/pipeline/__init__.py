"""Retraining in the operator's own system: the service hands out the start, and watches."""
