"""`fedforget demo`: the main job, as an operator would do it."""
