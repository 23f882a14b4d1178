"""What every feature stands on: the database, the store, signals, errors, limits and settings."""
