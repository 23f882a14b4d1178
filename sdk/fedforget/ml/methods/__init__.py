"""One file a method. Each takes a `Job` and its parameters, and returns an `Outcome`."""
