"""A run's folder: its description, its checkpoints, its saved policies, and their migrations."""
