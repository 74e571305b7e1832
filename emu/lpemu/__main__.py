import sys

from lpemu.cli.main import main

sys.exit(main())
