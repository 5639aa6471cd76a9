import sys

from omnirun.cli.main import main

sys.exit(main())
