"""Each kind of problem has a stable code, shared by the log, `ibweave status` and the manual."""

from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


@dataclass(frozen=True)
class ErrorCode:
    """Declared in the `error_codes` module of the package that reports it.

    Number ranges: 1xx daemon and configuration, 2xx discovery and devices, 3xx routing,
    4xx election and state, 5xx SA, 6xx PerfMgr, 7xx API.
    """

    number: int
    severity: Severity
    title: str
    advice: str  # the likely cause, and the remedy

    def __post_init__(self) -> None:
        CODES_BY_NUMBER.setdefault(self.number, self)

    def __str__(self) -> str:
        return f"IW{self.number}"


CODES_BY_NUMBER: dict[int, ErrorCode] = {}  # the codes of the modules imported so far

INTERNAL_ERROR = ErrorCode(
    100,
    Severity.ERROR,
    "Internal error",
    "This is a bug in ibweave, which keeps running. Please report these log lines.",
)
