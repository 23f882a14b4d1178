"""The audit. It gets two sets of weights, and knows nothing of what made one from the other."""
