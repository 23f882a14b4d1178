"""Training history: each client's updates, and the running sums that they fold into."""
