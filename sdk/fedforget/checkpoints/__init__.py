"""Checkpoints as users save them. These run on the user's machine, never on the server."""
