"""Uploaded records: hosted sites' data, the hold-out, and probes."""
