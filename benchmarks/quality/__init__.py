"""Every method beside retraining, on the same requests."""
