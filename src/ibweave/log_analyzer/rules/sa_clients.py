"""Rules for SA requests from clients, and for IPoIB kernel messages on the hosts."""

from ibweave.log_analyzer.decode import is_broadcast, is_ip_group
from ibweave.log_analyzer.parsing.field_extractors import EventFields
from ibweave.log_analyzer.parsing.message_patterns import LogSource, MessagePattern
from ibweave.log_analyzer.rules.rule import ERROR, INFO, WARNING, Rule, build_burst_predicate

NO_SUCH_GROUP = MessagePattern(
    "1B10 1B11 1B1B",
    "method = |Port 0x...failed to join non-existing|Provided Join State|Failed to create multicast group because"
    "|Broadcast group...not found",
)
JOIN_FAILED = MessagePattern("", "multicast join failed|sendonly multicast join failed", source=LogSource.IPOIB)
LINUX_ETIMEDOUT = 110


def _is_broadcast_join(fields: EventFields) -> bool:
    return fields.mgid is not None and is_broadcast(fields.mgid)


def _build_ipoib_pattern(phrases: str, chained: bool = False) -> MessagePattern:
    return MessagePattern("", phrases, chained=chained, source=LogSource.IPOIB)


RULES = (
    Rule(
        "no-broadcast-group",
        NO_SUCH_GROUP,
        ERROR,
        "IPoIB cannot start on {where}: the broadcast group {group} does not exist",
        "Only the SM can create that group, and does so for partitions that have the ipoib flag. The host's join, "
        "with component mask {mask}, lacks the components required to create it",
        "Add the ipoib flag to that partition in partitions.conf, as in `Default=0x7fff, ipoib : ALL=full;`",
        condition=_is_broadcast_join,
        location_fields="guid",
    ),
    Rule(
        "no-listener",
        NO_SUCH_GROUP,
        INFO,
        "Joins of multicast groups with no full member are harmless: {group}",
        "A host ({where}) sent to an IP multicast group that no port has joined, such as the all-routers group of a "
        "network without routers. A send-only member cannot create a group, so the packet is dropped",
        "No action required. To suppress the messages, create these groups with mgid= lines in partitions.conf",
        condition=lambda fields: fields.mgid and is_ip_group(fields.mgid),
        location_fields="guid",
    ),
    Rule(
        "no-such-group",
        NO_SUCH_GROUP,
        WARNING,
        "Joins from {where} were rejected because group {group} does not exist",
        "The join, with component mask {mask}, lacks the JoinState or the components required to create the group",
        "Start the program that creates the group first, or add it to partitions.conf",
        location_fields="guid",
    ),
    Rule(
        "join-mismatch",
        MessagePattern(
            "1B12 1B13 1B1A 1B1C 1B26",
            "...validate_more_comp_fields|...validate_other_comp_fields|...validate_modify|Requested MGRP parameters",
        ),
        WARNING,
        "Multicast joins from {where} were rejected because their parameters do not match the group",
        "Usually the port's rate or MTU is below the group's: the link trained at 1x, or the HCA is old. If the group "
        "is the IPoIB broadcast group, that host has no IPoIB",
        "Check the port's width and speed with `iblinkinfo`, or lower rate= and mtu= in partitions.conf",
        location_fields="guid",
        is_conclusive=False,
    ),
    Rule(
        "invalid-group",
        MessagePattern(
            "1B01 1B22 1B24 1B28", "Invalid prefix|Wrong MGID Prefix|Requested MGID invalid|MGID uses|Invalid requested"
        ),
        WARNING,
        "Requests to create groups with malformed MGIDs were rejected",
        "A client requested an MGID that the specification forbids, as osmtest does on purpose",
        "Correct that client. With -v, OpenSM logs the requester",
    ),
    Rule(
        "join-outside-partition",
        MessagePattern("1B14", "Cannot join port...not in partition"),
        WARNING,
        "A join of {group} was rejected because {where} is not in its partition",
        "The host has an interface for a P_Key that partitions.conf does not assign to it",
        "Add the port to that partition, or remove the interface",
        location_fields="guid",
    ),
    Rule(
        "invalid-leave",
        MessagePattern("1B25", "Received an invalid delete request"),
        INFO,
        "Invalid multicast leaves from {where} are harmless",
        "The host left groups ({group}) for which this SM has no MCMemberRecord, which is normal after an SM restart",
        "No action required",
        location_fields="guid",
    ),
    Rule(
        "out-of-groups",
        MessagePattern("1B19 1B23", "...get_new_mlid failed|All available...mlids are taken"),
        ERROR,
        "No MLID is free, so new multicast groups are rejected",
        "The smallest MFT in the subnet is full. With IPv6, each host uses its own solicited-node group",
        "Set consolidate_ipv6_snm_req, or disable IPv6 on the IPoIB interfaces",
    ),
    Rule(
        "no-shared-partition",
        MessagePattern(
            "1F1A 1F1B 1F1D 1F1E 4518 4519 451C 451D",
            "Ports...do not share|Ports...do not have any shared|QoS level...doesn't define",
        ),
        WARNING,
        "PathRecord queries were rejected for ports that share no partition",
        "The two ports have no common P_Key of which at least one is a full member",
        "If they must communicate, correct partitions.conf for the ports in the evidence",
    ),
    Rule(
        "unknown-requester",
        MessagePattern(
            "1805 1B04 1D04 1F16 2104 2404 2409 2603 2803 2A04 4309 4407 4604 4A07 5104 5304",
            "Cannot find requester physical port",
        ),
        INFO,
        "SA queries came from ports unknown to the SM",
        "The ports had just been removed or were not yet discovered. Clients retry, so this is harmless during a sweep",
        "No action required",
        escalate_if=build_burst_predicate(100),
    ),
    Rule(
        "unsupported-query",
        MessagePattern("1A01 1A04 1A05", "Unsupported attribute|Unsupported method"),
        INFO,
        "Clients sent the SA unsupported attributes or methods",
        "Usually a vendor's driver probing for its own extensions, which is harmless",
        "No action required",
    ),
    Rule(
        "sa-overload",
        MessagePattern("", "Dropping MAD since the dispatcher|Responding BUSY status since"),
        WARNING,
        "The SA is overloaded and drops queries",
        "Queries were queued for longer than max_msg_fifo_timeout. Typical causes are a large job that queries all "
        "its paths at once, and sweeps that block the SA",
        "Remove the cause of repeated sweeps, and cache paths on the hosts with ibacm",
        escalate_if=build_burst_predicate(1000),
    ),
    Rule(
        "ipoib-no-manager",
        JOIN_FAILED,
        WARNING,
        "IPoIB joins on {where} timed out",
        "The SA did not respond: there was no master SM, or it was busy. The host retries",
        "Check with `sminfo` that there is a master SM, and read its log for this time range",
        condition=lambda fields: fields.error_number == LINUX_ETIMEDOUT,
        location_fields="interface",
        escalate_if=build_burst_predicate(10),
        caused_by="failover master-silent master-stopped own-port-down killed sa-overload",
    ),
    Rule(
        "ipoib-interrupted",
        JOIN_FAILED,
        INFO,
        "IPoIB joins on {where} were interrupted, with {error}",
        "The port's LID or SM changed during the join. The host retries, so this is harmless",
        "No action required",
        condition=lambda fields: fields.error_number in (11, 102),
        location_fields="interface",
    ),
    Rule(
        "ipoib-no-broadcast",
        JOIN_FAILED,
        ERROR,
        "IPoIB cannot start on {where}: its join of the broadcast group {group} failed with {error}",
        "The partition has no ipoib flag, the port is not a member, or the port's rate is below the group's. Only the "
        "SM's log shows which",
        "Analyze the SM's log too. P_Key 0x8000 means that the port is in no partition",
        condition=_is_broadcast_join,
        location_fields="interface",
        caused_by="ipoib-attach-failed no-broadcast-group join-mismatch join-outside-partition out-of-groups",
        is_conclusive=False,
    ),
    Rule(
        "ipoib-no-listener",
        JOIN_FAILED,
        INFO,
        "Failed joins of {group} on {where} are most likely harmless",
        "The host sent to a group that has no full member",
        "No action required, unless an application on this host must receive that group: then read the SM's log",
        location_fields="interface",
        caused_by="ipoib-attach-failed no-listener join-mismatch join-outside-partition out-of-groups",
    ),
    Rule(
        "ipoib-stalled",
        _build_ipoib_pattern("transmit timeout|queue stopped", chained=True),
        ERROR,
        "IPoIB's send queue stalled on {where}",
        "Sends stopped completing. If tx_head is greater than tx_tail, the fabric is blocked (a credit loop, or an "
        "unresponsive peer) or the HCA hung; if they are equal, the driver failed to wake the queue",
        "Check PortXmitWait with `perfquery`, and check for credit loops with `ibweave plan`. Update the driver",
        location_fields="interface",
        is_conclusive=False,
    ),
    Rule(
        "ipoib-send-failed",
        _build_ipoib_pattern("failed send event|failed cm send event|post_send failed|failed recv event|cm recv error"),
        WARNING,
        "IPoIB transfers failed on {where}",
        "Status 12 means that the peer stopped acknowledging, as when it reboots or loses its route; 5 is the flush "
        "that follows. A failed post_send means that the send queue overflowed",
        "Check the peer and the SM's log for this time range. Datagram mode tolerates unreachable peers better",
        location_fields="interface",
        caused_by="ipoib-stalled",
        is_conclusive=False,
    ),
    Rule(
        "ipoib-attach-failed",
        _build_ipoib_pattern("failed to attach to multicast group|couldn't attach QP", chained=True),
        WARNING,
        "The local driver of {where} refused to attach a QP to multicast group {group}, so the join failed",
        "The SA accepted the join, but the local driver failed: its multicast table is full, or it has a bug",
        "Update the driver and the firmware, or raise the driver's limit on multicast groups",
        location_fields="interface",
        is_conclusive=False,
    ),
    Rule(
        "ipoib-mtu",
        _build_ipoib_pattern("packet len|mtu...will cause multicast|enabling connected mode will cause"),
        INFO,
        "The MTU of {where} exceeds the limit for multicast and for datagram-mode peers",
        "Connected mode allows large unicast packets, but not large multicast packets. This is usually harmless",
        "If large packets are dropped, configure the same mode and MTU on all hosts",
        location_fields="interface",
        escalate_if=build_burst_predicate(20),
    ),
    Rule(
        "ipoib-no-path",
        _build_ipoib_pattern("PathRec status|ib_sa_path_rec_get failed|No path record"),
        WARNING,
        "IPoIB on {where} could not resolve a PathRecord to a peer",
        "The peer is down or in another partition, or the SA did not respond",
        "Query the same path with `saquery -p`",
        location_fields="interface",
        caused_by="no-shared-partition dead-end",
        is_conclusive=False,
    ),
    Rule(
        "ipoib-no-pkey",
        _build_ipoib_pattern("P_Key 0x...not found"),
        WARNING,
        "The port of {where} does not have P_Key {value}",
        "The SM has not made this port a member of that partition",
        "Add the port to the partition in partitions.conf",
        location_fields="interface",
        caused_by="bad-partitions",
    ),
)
