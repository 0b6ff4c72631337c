"""`python -m rollgrad`."""

import sys

from rollgrad._application import cli

sys.exit(cli.main())
