from tests.buckets import bucket
from tests.mishaps import run, unbroken

__all__ = ["bucket", "run", "unbroken"]
