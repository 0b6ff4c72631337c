"""A policy and its wrappers as a file that runs without rollgrad."""
