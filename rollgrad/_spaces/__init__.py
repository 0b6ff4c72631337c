"""Gymnasium's spaces: their values as arrays, as features and as actions, and action masks."""
