"""Measuring a policy's return and its probabilities."""
