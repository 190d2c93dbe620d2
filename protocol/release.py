import sys

RELEASE = "0.2.0"

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
