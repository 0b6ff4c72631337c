"""Gradient checks, landscapes, evaluation and checkpoints."""
