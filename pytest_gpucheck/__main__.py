import sys

from pytest_gpucheck.cli import main

sys.exit(main())
