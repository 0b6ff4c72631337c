"""The trainer, the command line and helpers for test suites."""
