import sys

RELEASE = "0.1.0"

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
