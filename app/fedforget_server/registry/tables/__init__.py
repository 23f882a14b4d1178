"""The registry's rows."""
