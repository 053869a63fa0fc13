from tests.inference.conftest import trained

__all__ = ["trained"]
