from tests.parallel.conftest import engine

__all__ = ["engine"]
