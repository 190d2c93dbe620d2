from tests.parallel.conftest import engine, said

__all__ = ["engine", "said"]
