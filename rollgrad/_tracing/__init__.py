"""From a policy of any kind to its step as a pure function."""
