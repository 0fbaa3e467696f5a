import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def timed(work: Callable[..., T], *arguments: Any, **options: Any) -> tuple[float, T]:
    began = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - began, result
