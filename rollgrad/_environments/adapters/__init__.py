"""The auto-resetting view, and other libraries' protocols on top of it."""
