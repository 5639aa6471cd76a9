import sys

from omnirun.cli import main

sys.exit(main())
