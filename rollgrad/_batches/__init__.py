"""`BatchEnv`, with its description, its state and its backends."""
