"""The error codes of the SA."""

from ibweave.events import ErrorCode, Severity

BROADCAST_JOIN_REJECTED = ErrorCode(
    500,
    Severity.WARNING,
    "IPoIB broadcast join rejected",
    "The host's IPoIB interface has no carrier. Repair its link, or change the partition in partitions.conf.",
)
JOIN_REJECTED = ErrorCode(
    501,
    Severity.WARNING,
    "Multicast join rejected",
    "The host does not receive this group's traffic. Compare the requested parameters with `saquery MCMR`.",
)
NON_MEMBER_LEAVE = ErrorCode(
    502,
    Severity.INFO,
    "Multicast leave from a non-member",
    "This is harmless, and common after an SM failover or handover.",
)
LIMIT_EXCEEDED = ErrorCode(
    503,
    Severity.WARNING,
    "SA request limit exceeded",
    "Look for a misbehaving SA client on the host. docs/subnet-administrator.md lists the limits.",
)
QUEUE_OVERFLOW = ErrorCode(
    504,
    Severity.WARNING,
    "SA request queue overflow",
    "Other ports are unaffected. Look for an SA client on the host that sends requests without awaiting responses.",
)
INVALID_SA_KEY = ErrorCode(
    505,
    Severity.WARNING,
    "Invalid SA_Key",
    "Pass this SM's sa_key to the tool (`saquery --smkey`), or no SA_Key.",
)
NOT_PERMITTED = ErrorCode(
    506,
    Severity.WARNING,
    "Modification of another port's SA records rejected",
    "Only the port that registered a record may modify it. Check the SA clients on the host.",
)
UNDELIVERED = ErrorCode(
    507,
    Severity.INFO,
    "SA response or Report not delivered",
    "The client stopped receiving, or its link went down. If it recurs, check the host's drivers.",
)
GROUP_NOT_AS_CONFIGURED = ErrorCode(
    508,
    Severity.WARNING,
    "Multicast group differs from the configuration",
    "New parameters would disconnect the current members: restart the SM to apply them. "
    "If the MFT is full, configure fewer groups.",
)
MFT_TOO_SMALL = ErrorCode(
    509,
    Severity.WARNING,
    "MFT too small",
    "This switch cannot forward the higher MLIDs. New groups get MLIDs that fit; restart the SM to reassign all.",
)
GROUP_SL_CONFLICT = ErrorCode(
    510,
    Severity.WARNING,
    "Multicast group deleted: SL reserved by routing",
    "Its SL could cause a credit loop. Its members are sent ClientReregister, on which IPoIB rejoins; "
    "restart other applications that used the group.",
)
