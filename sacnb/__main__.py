import sys

from sacnb.lab.cli import main

sys.exit(main())
