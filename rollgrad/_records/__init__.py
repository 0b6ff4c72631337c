"""The record of a collection, and its views."""
