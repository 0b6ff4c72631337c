"""Assertions and scripted environments for users' own test suites."""
