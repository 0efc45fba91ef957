"""Error codes for configuration loading and validation."""

from ibweave.events.error_code import ErrorCode, Severity

UNSUPPORTED_KEY = ErrorCode(
    150,
    Severity.WARNING,
    "Unsupported setting",
    "Confirm that the site does not depend on the setting, then remove it.",
)
UNKNOWN_KEY = ErrorCode(151, Severity.WARNING, "Unknown key", "The line has no effect; correct it or remove it.")
SUSPICIOUS_SETTING = ErrorCode(
    152,
    Severity.WARNING,
    "Setting may have an unintended effect",
    "Edit the file to state the intended setting explicitly.",
)
RELOAD_REJECTED = ErrorCode(
    153,
    Severity.ERROR,
    "Reload rejected",
    "The last valid configuration remains in effect; correct the file and reload.",
)
NEEDS_RESTART = ErrorCode(
    154, Severity.WARNING, "Change needs a restart", "The previous value remains in effect until the SM restarts."
)
NOT_ON_FABRIC = ErrorCode(
    155, Severity.WARNING, "GUID or name not found in the fabric", "Check for a typing error or a replaced device."
)
TOO_SLOW_FOR_GROUP = ErrorCode(
    156,
    Severity.WARNING,
    "Port cannot join its broadcast group",
    "IPoIB stays down on that port; repair the link, or lower the partition's rate or mtu.",
)
