"""Files that are written atomically, and carry a version."""
