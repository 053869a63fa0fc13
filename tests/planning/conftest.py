from tests.mishaps import run, unbroken

__all__ = ["run", "unbroken"]
