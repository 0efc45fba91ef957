"""The IW codes of the state directory."""

from ibweave.events import ErrorCode, Severity

STATE_WRITE_FAILED = ErrorCode(
    406, Severity.ERROR, "State cannot be saved", "Free disk space, or fix the directory's permissions."
)
STATE_FILE_CORRUPT = ErrorCode(
    407,
    Severity.WARNING,
    "State file is corrupt",
    "The valid lines are used. Correct the invalid line if its entry is needed.",
)
