"""What is known of each model: its clients, checkpoints, rounds and data sets."""
