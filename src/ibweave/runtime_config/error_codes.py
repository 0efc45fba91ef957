"""Error codes of the run-time configuration."""

from ibweave.events import ErrorCode, Severity

PKEY_CONFLICT = ErrorCode(
    703,
    Severity.ERROR,
    "P_Key is defined both in the file and through the API",
    "The file's rules for it are ignored. Give them another P_Key, or let them apply with `ibweave partitions delete`.",
)
UNREADABLE_SETTINGS = ErrorCode(
    704,
    Severity.ERROR,
    "The master's run-time settings cannot be read",
    "The last readable values remain in effect. Run the same version of ibweave on every SM.",
)
CONFLICTING_CHANGES = ErrorCode(
    705,
    Severity.ERROR,
    "Changes made at different SMs conflict",
    "The more restrictive change applies. Repeat the intended change, with `ibweave partitions`, `drain` or `undrain`.",
)
UNSAVED_CONFIG = ErrorCode(
    706,
    Severity.ERROR,
    "The run-time configuration cannot be saved",
    "Changes are rejected until it can. Check the disk of the state directory, and repeat the change.",
)
ETCD_UNAVAILABLE = ErrorCode(
    715,
    Severity.ERROR,
    "etcd is unavailable",
    "Changes are rejected; routing and the SA continue. Check etcd's quorum, and the `store` keys.",
)
ETCD_RESTORED = ErrorCode(
    716,
    Severity.WARNING,
    "etcd lacked changes that this SM has",
    "This is expected on moving to etcd. Otherwise the cluster was wiped or restored: check `ibweave partitions`.",
)
ETCD_INCOMPLETE = ErrorCode(
    717,
    Severity.ERROR,
    "etcd has lost data, and this SM's copy may be stale",
    "Ports keep their P_Keys. Start the other SMs, or run `ibweave forget-peer` to accept this copy.",
)
