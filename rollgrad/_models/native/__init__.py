"""Environments written in TensorFlow, and the backend that holds them."""
