"""Distributions over actions: scoring and sampling them in TensorFlow, and in NumPy."""
