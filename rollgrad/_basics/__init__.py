"""Checks, spaces, seeding and records. No TensorFlow."""
