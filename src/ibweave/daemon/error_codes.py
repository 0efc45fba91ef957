"""Error codes for the process and its environment."""

from ibweave.events import ErrorCode, Severity

UNMANAGED_PORT = ErrorCode(
    101,
    Severity.WARNING,
    "Another local port has no SM",
    "If it is on a subnet of its own, start a second instance there with -g.",
)
SHARED_STATE = ErrorCode(
    102, Severity.WARNING, "State directory is in use", "Give each instance its own directory in OSM_CACHE_DIR."
)
PORT_LOST = ErrorCode(
    104, Severity.ERROR, "Local port removed", "The SM exits. Restart it once the driver is loaded again."
)
LOG_FAILED = ErrorCode(
    105, Severity.ERROR, "The log cannot be written", "Free some space. Until then, `ibweave events` has its lines."
)
DUMP_FAILED = ErrorCode(
    103, Severity.WARNING, "A dump cannot be read or written", "Check dump_files_dir and sa_db_file."
)
