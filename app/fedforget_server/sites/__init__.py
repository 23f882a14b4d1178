"""Work for the agents that run where the data is."""
