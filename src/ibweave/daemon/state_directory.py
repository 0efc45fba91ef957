"""Selects and locks an SM's state directory, so that no two SMs share one."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path

from ibweave.daemon.error_codes import SHARED_STATE
from ibweave.events import EventLog
from ibweave.util.errors import FileError
from ibweave.util.files import get_state_directory
from ibweave.util.formatting import format_guid


def claim_state_directory(guid: int, event_log: EventLog, cleanup: ExitStack) -> Path:
    """Lock the default directory until `cleanup` ends; if another SM has it, a subdirectory named by `guid`."""
    default_directory = get_state_directory()
    port_directory = default_directory / format_guid(guid)
    if not port_directory.is_dir() and _try_lock_directory(default_directory, cleanup):
        return default_directory
    if not port_directory.is_dir():
        event_log.log_problem(SHARED_STATE, f"{default_directory} is locked by another SM; using {port_directory}")
    if not _try_lock_directory(port_directory, cleanup):
        raise FileError(port_directory, None, "is in use by another SM on this port", "Stop that one first")
    return port_directory


def _try_lock_directory(directory: Path, cleanup: ExitStack) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        remedy = "Run as root, or name another directory in OSM_CACHE_DIR"
        raise FileError(directory, None, f"cannot hold the SM's state ({error.strerror})", remedy) from error
    return True
