"""Keep the profiler's own errors out of the user's training."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from minitrain.engine.intercept import never_compiled

Method = TypeVar("Method", bound=Callable[..., None])


def guarded(method: Method) -> Method:
    """Its errors go to `self.on_error`."""

    @functools.wraps(method)
    @never_compiled
    def run(self: Any, *args: Any) -> None:
        if not is_dynamo_compiling():
            try:
                method(self, *args)
            except Exception as error:
                self.on_error(error)

    return cast(Method, run)
