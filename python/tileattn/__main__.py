import sys

from tileattn._cli.main import main

sys.exit(main())
