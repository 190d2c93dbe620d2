import sys

RELEASE = "0.3.0"

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
