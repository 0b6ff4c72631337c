"""Collecting and scoring inside a user's `tf.function`, where all shapes are fixed."""
