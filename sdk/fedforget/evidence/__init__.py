"""Signing and offline verification. Nothing here needs torch or a server."""
