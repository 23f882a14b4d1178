"""Tokens, and what each role may do."""
