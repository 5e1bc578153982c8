import sys

from trainbridge.cli import main

sys.exit(main())
