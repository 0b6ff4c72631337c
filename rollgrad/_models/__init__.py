"""Policies, their distributions and environments written in TensorFlow."""
