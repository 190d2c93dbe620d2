from tests.parallel.conftest import said

__all__ = ["said"]
