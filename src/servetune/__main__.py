import sys

from servetune.tuner.cli import main

sys.exit(main())
