"""The sites of one job, and training across them."""
