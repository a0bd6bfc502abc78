import sys

from sacnb.cli import main

sys.exit(main())
