import sys

from lpemu.cli.main import console

sys.exit(console())
