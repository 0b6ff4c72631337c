"""The return around a policy."""
