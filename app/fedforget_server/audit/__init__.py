"""The hash-chained log, and the keys that sign evidence."""
