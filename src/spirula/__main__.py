import sys

from spirula.cli import main

sys.exit(main())
