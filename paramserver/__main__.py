import sys

from paramserver.launch.cli import main

if __name__ == "__main__":
    sys.exit(main())
