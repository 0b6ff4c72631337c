"""A policy with all that stands between it and the raw environment."""
