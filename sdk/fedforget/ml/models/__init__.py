"""One model on one machine: its code, weights, records and training."""
