"""The part of scoring that needs graphs but no policy, and so also runs in workers."""
