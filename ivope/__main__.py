import sys

from ivope.cli.main import main

sys.exit(main())
