"""Graphs and tapes, and every private call into TensorFlow, Keras or TensorFlow Probability."""
