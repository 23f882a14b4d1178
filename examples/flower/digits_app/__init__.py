"""A Flower app whose rounds fedforget records."""
