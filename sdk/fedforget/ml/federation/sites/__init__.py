"""A site holds one client's data, and does what an order says with it."""
