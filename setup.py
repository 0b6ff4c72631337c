"""For tools that look for a setup.py. The metadata is in pyproject.toml."""

import setuptools

setuptools.setup()
