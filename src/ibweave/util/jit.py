"""The decorator that compiles routing kernels. Importing this module imports Numba, which is slow: import it lazily."""

import logging
from collections.abc import Callable
from typing import cast

import numba
import numpy as np
from numba.core import event

from ibweave.util.files import get_state_directory

# Cast for a constant or uint8 argument of a kernel, for which Numba would otherwise compile another overload.
int64 = cast("Callable[[int], int]", np.int64)


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Logs each compilation. Numba sends no such event for code that it loads from its cache."""

    def on_start(self, _event: event.Event) -> None:
        logging.getLogger(__name__).info("This takes several seconds; the result is cached for later starts")

    def on_end(self, _event: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationListener())


def kernel[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """JIT-compile `function` on first call, cache the code on disk, and release the GIL while it runs."""
    try:
        dispatcher = numba.njit(function, nogil=True, cache=True)
    except RuntimeError:  # neither the installation directory nor the home directory is writable
        numba.config.CACHE_DIR = str(get_state_directory() / "kernels")
        try:
            dispatcher = numba.njit(function, nogil=True, cache=True)
        except RuntimeError:
            logging.getLogger(__name__).info("Set NUMBA_CACHE_DIR to a writable directory to cache the result")
            dispatcher = numba.njit(function, nogil=True)
    return cast("Callable[Arguments, Result]", dispatcher)
