"""The error codes of PerfMgr: faults of links that are still up."""

from ibweave.events import ErrorCode, Severity

DEGRADED_LINK = ErrorCode(
    601,
    Severity.WARNING,
    "Link below the width or speed that both ends support",
    "A lane has failed, or the cable is rated for a lower speed: reseat or replace it. Otherwise check the enabled "
    "widths and speeds with `ibportstate`.",
)
ERRORS_RISING = ErrorCode(
    602,
    Severity.WARNING,
    "Link error counters rising",
    "The cable, a connector or a transceiver is failing: drain the link, then reseat, clean or replace the cable.",
)
DISCARDS = ErrorCode(
    603,
    Severity.WARNING,
    "PortXmitDiscards rising",
    "Packets exceeded the head-of-queue lifetime or the link MTU: look for a hung host or a congested link "
    "downstream of this port.",
)
CONGESTION = ErrorCode(
    604,
    Severity.INFO,
    "Congestion",
    "PortXmitWait is high: the remote port grants too few credits. If it persists, look for a slow receiver "
    "downstream of this port.",
)
SATURATED = ErrorCode(
    605,
    Severity.INFO,
    "Error counter saturated",
    "The counter cannot record further errors. Note the link, then clear it with `perfquery -R LID PORT`.",
)
