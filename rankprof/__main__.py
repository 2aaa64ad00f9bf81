import sys

from rankprof.cli import main

sys.exit(main())
