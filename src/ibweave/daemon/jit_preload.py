"""Prepares the process so that a repair or a burst of SA requests does not wait for it."""

import gc
import logging

from ibweave.config.configuration import Configuration
from ibweave.daemon.threads import run_in_daemon_thread
from ibweave.events import EventLog
lazy from ibweave.routing import api


def tune_garbage_collector() -> None:
    """Make full collections rare: they stall the SA, and the fabric's objects and group members are long-lived."""
    gc.freeze()
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 100)


async def preload_kernels(config: Configuration, event_log: EventLog) -> None:
    """Load or compile, in a thread, the routing code that a takeover or a repair needs under `config`."""
    try:
        # The lambda defers the lazy import to the thread.
        await run_in_daemon_thread(lambda: api.preload_kernels(config.options.routing_engine))
    except Exception as error:
        event_log.log_internal_error("loading the routing code", error)


def log_jit_compilation(event_log: EventLog) -> None:
    """The first start after an installation is slow, and the log should say why."""
    logger = logging.getLogger("ibweave.util.jit")

    def log_first_record(record: logging.LogRecord) -> bool:
        logger.setLevel(logging.WARNING)
        event_log.log_info(f"Compiling the routing code for this machine. {record.getMessage()}")
        return False

    logger.setLevel(logging.INFO)
    logger.addFilter(log_first_record)
