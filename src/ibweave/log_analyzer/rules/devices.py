"""Rules for link faults, traps, and invalid device attributes."""

from ibweave.log_analyzer.parsing.field_extractors import EventFields
from ibweave.log_analyzer.parsing.message_patterns import MessagePattern
from ibweave.log_analyzer.rules.rule import ERROR, INFO, WARNING, Rule, build_burst_predicate, is_unresolved
from ibweave.log_analyzer.rules.state_changes import NOTICE, ROUTE
from ibweave.wire.smp import Trap

UNKNOWN_SENDER = MessagePattern(
    "7501 7502 7503 7504 3809 3812 3813",
    "Lid is out of range|Cannot locate port object by lid|Failed to find source physical port for trap"
    "|No physical port found for trap",
)
REPEATED_TRAP = MessagePattern("3804", "Received trap...times consecutively", verbose=True)
BAD_KEY = MessagePattern("", "Bad P_Key:|Bad Q_Key:")
TRAP = MessagePattern(
    "",
    "Received Generic Notice|Received Vendor Notice",
    continuations=(UNKNOWN_SENDER, REPEATED_TRAP, BAD_KEY, ROUTE, NOTICE),
)
DUPLICATE_GUID = MessagePattern(
    "0D01 0D15 0D1C",
    "Found duplicated|Duplicate Port GUID|No physical port found...duplicate|FATAL: duplicated guids",
    continuations=(ROUTE,),
)
LINK_STATE = MessagePattern("", "Switch 0x...changed state from")
PORT_REMOVED = MessagePattern("", "Removed port with GUID")


def _is_local_trap(fields: EventFields) -> bool:
    """A trap from the SM's own port never crosses a link, so its source LID is 0."""
    return fields.trap == Trap.PORT_CHANGED and fields.contains_any("outofrange: 0", "outofrange:0")


def _build_link_trap_rule(trap: Trap, name: str, summary: str, cause: str, advice: str) -> Rule:
    summary = f"{summary} at {{where}} (trap {trap.value})"
    return Rule(
        name,
        TRAP,
        WARNING,
        summary,
        cause,
        advice,
        condition=lambda fields: fields.trap == trap,
        location_fields="guid lid port route",
        per_location=True,
        escalate_if=build_burst_predicate(10),
    )


RULES = (
    Rule(
        "link-changed",
        TRAP,
        INFO,
        "A link went up or down on the switch at {where} (trap 128)",
        "Any reboot or reconnection on that switch causes this, and one heavy sweep. The trap does not identify the "
        "port",
        "If no maintenance explains it, find the port by its LinkDownedCounter with `ibqueryerrors`",
        condition=lambda fields: fields.trap == Trap.LINK_STATE_CHANGED,
        location_fields="guid lid route",
        per_location=True,
        escalate_if=build_burst_predicate(6),
        escalated_summary="Repeated link changes on the switch at {where} (trap 128): a flapping link, or reboots",
        caused_by="link-state port-lost port-bounced",
    ),
    _build_link_trap_rule(
        Trap.LINK_INTEGRITY,
        "link-integrity",
        "Physical errors exceeded the LocalPhyErrors threshold",
        "The cable, a connector or a transceiver is faulty, and packets are being lost",
        "Reseat and clean that cable, and replace it if the errors continue",
    ),
    _build_link_trap_rule(
        Trap.BUFFER_OVERRUN,
        "buffer-overrun",
        "Receive buffers overran",
        "The remote port sends more than its credits allow: the ports disagree on VLs or MTU, or the link corrupts "
        "packets",
        "Compare OperVLs and NeighborMTU at both ends with `smpquery portinfo`, then try another cable",
    ),
    _build_link_trap_rule(
        Trap.FLOW_CONTROL_WATCHDOG,
        "flow-control",
        "Flow control updates stopped arriving",
        "The remote device is hung or resetting, or has fewer operational VLs than this port",
        "Check that device, and compare OperVLs at both ends with `smpquery portinfo`",
    ),
    Rule(
        "own-trap",
        TRAP,
        INFO,
        "A trap 144 from the SM's local port is harmless",
        "The port reported that IsSM is now set. A local trap has source LID 0, which OpenSM fails to look up",
        "No action required",
        condition=_is_local_trap,
    ),
    Rule(
        "port-changed",
        TRAP,
        INFO,
        "Trap {trap} from {where} is harmless",
        "A port reported a new CapabilityMask or NodeDescription, as hosts do when they boot or start an SM",
        "No action required, unless one port sends it continuously: each trap can trigger a sweep",
        condition=lambda fields: fields.trap in (Trap.PORT_CHANGED, Trap.SYSTEM_IMAGE_CHANGED),
        location_fields="guid lid",
        escalate_if=build_burst_predicate(50),
        escalated_summary="Trap {trap} is received repeatedly from {where}",
    ),
    Rule(
        "m-key-violation",
        TRAP,
        WARNING,
        "Requests with the wrong M_Key were rejected by {where} (trap 256)",
        "A second SM or a diagnostic tool does not have the port's M_Key",
        "Configure the same m_key on every SM, and pass it to the tools with -y",
        condition=lambda fields: fields.trap == Trap.BAD_M_KEY,
        location_fields="guid lid",
    ),
    Rule(
        "key-violation",
        TRAP,
        WARNING,
        "Packets with the wrong P_Key or Q_Key were dropped at {where}: trap {trap}",
        "A host sends in a partition of which the receiver is not a member, or both are limited members",
        "Compare the hosts' P_Keys with partitions.conf. LID1 in the evidence is the sender",
        condition=lambda fields: fields.trap in (Trap.BAD_P_KEY, Trap.BAD_Q_KEY, Trap.BAD_P_KEY_AT_SWITCH),
        location_fields="guid lid",
    ),
    Rule(
        "other-trap",
        TRAP,
        INFO,
        "Other traps came from {where}: {trap}",
        "OpenSM logs every trap as an error, regardless of its type",
        "Look up the trap number in the device's manual",
        location_fields="guid lid",
        is_conclusive=False,
    ),
    Rule(
        "trap-storm",
        REPEATED_TRAP,
        WARNING,
        "A port sent the same trap repeatedly",
        "A link is flapping or failing, or the port does not receive the SM's TrapRepress",
        "The preceding trap message identifies the sender",
    ),
    Rule(
        "port-shunned",
        MessagePattern(
            "3810 3811", "Disabling noisy|Disabling physical port|Marking unhealthy|Failed to disable", verbose=True
        ),
        WARNING,
        "The SM stopped using {where}, which sent too many traps",
        "Its link fails repeatedly",
        "Replace the cable. A disabled port stays disabled until `ibportstate` enables it",
        location_fields="guid lid port",
    ),
    Rule(
        "unknown-sender",
        UNKNOWN_SENDER,
        INFO,
        "Packets came from a LID unknown to the SM",
        "The sender had just been removed or was not yet discovered. This is harmless during a sweep",
        "No action required, unless it continues: then look for a second master SM that assigns LIDs",
        escalate_if=build_burst_predicate(100),
    ),
    Rule(
        "link-state",
        LINK_STATE,
        INFO,
        "The link changed state at {where}",
        "A reboot or a reconnection causes this a few times; a faulty cable causes it repeatedly",
        "If no maintenance explains it, reseat or replace the cable",
        location_fields="guid port",
        escalate_if=build_burst_predicate(8),
        escalated_summary="The link is flapping at {where}",
    ),
    Rule(
        "port-lost",
        PORT_REMOVED,
        WARNING,
        "The SM removed {where} from the subnet, and the log shows no recovery",
        "The node was shut down, or its cable or its switch failed",
        "If that was not planned, check its power and its cable",
        location_fields="guid",
        caused_by="own-port-down timeout",
        is_conclusive=False,
    ),
    Rule(
        "duplicate-guid",
        DUPLICATE_GUID,
        ERROR,
        "Duplicate GUID: {where} was discovered at two locations, {attachments}",
        "Two devices have the same GUID, as after a firmware update that erased it. A cable moved during a sweep "
        "causes this once",
        "If it repeats, disconnect one of the two and reprogram the GUID that is on its label",
        condition=lambda fields: fields.attachments,
        location_fields="guid",
        per_location=True,
    ),
    Rule(
        "duplicate-port-guid",
        DUPLICATE_GUID,
        ERROR,
        "Duplicate GUID: more than one port reports the GUID of {where}",
        "Two devices have the same GUID, as after a firmware update that erased it",
        "Follow the routes in the evidence, disconnect one of the two and reprogram its GUID",
        location_fields="guid route",
        caused_by="duplicate-guid",
    ),
    Rule(
        "loopback",
        MessagePattern(
            "0D18",
            "...Duplicate GUID found by link from a port to itself",
            continuations=(ROUTE,),
            chained=True,
            verbose=True,
        ),
        ERROR,
        "A port is linked to itself, at {where}",
        "The port has a loopback plug, or two HCAs with the same GUID are connected back to back",
        "Remove the plug, or give one HCA a unique GUID. With -y, OpenSM continues to run despite this error",
        location_fields="guid port route",
    ),
    Rule(
        "broken-identity",
        MessagePattern("0D16 0D17 0D0A 0D0C 0F15", "Got Zero|...is non-compliant", continuations=(ROUTE,)),
        ERROR,
        "The device at {where} reports an invalid GUID or port number, and is not managed",
        "Its firmware is corrupt or has no GUID programmed",
        "Reprogram its firmware and GUID",
        location_fields="guid route",
    ),
    Rule(
        "bad-table-top",
        MessagePattern("3610", "Bad LinearFDBTop value"),
        WARNING,
        "The switch {where} reports an invalid LinearFDBTop, {value}",
        "Unicast LIDs end at 0xBFFF, so this is a firmware fault, usually the power-on value. The SM treats it as "
        "zero and continues; it does not explain timeouts",
        "Update that switch's firmware",
        location_fields="guid",
    ),
    Rule(
        "bad-lid",
        MessagePattern("0F04 0F08 0F09", "Got invalid base LID|Invalid base LID"),
        INFO,
        "Some ports came up with a LID outside the unicast range",
        "Some firmware starts with such a LID. The SM assigns a valid one, so this is harmless",
        "No action required",
    ),
    Rule(
        "lid-conflict",
        MessagePattern("3322 3323 3324 3A04", "lid...port_lid_tbl|port 0x...port_lid_tbl|Port 0x...has LID 0"),
        WARNING,
        "The LID of {where} differs from the one that the SM assigned",
        "A Set was lost, the port was reset during a sweep, or a second master SM also assigns LIDs",
        "If it repeats, look for another master with `saquery -s`",
        location_fields="guid",
        escalate_if=is_unresolved,
        caused_by="write-unanswered timeout sm-key duplicate-guid",
    ),
    Rule(
        "out-of-lids",
        MessagePattern("0307", "OPENSM RAN OUT OF LIDS"),
        ERROR,
        "No unicast LID is free",
        "Each port uses 2^LMC LIDs, and removed ports keep theirs in guid2lid",
        "Lower the LMC, or clear guid2lid while the SM is stopped",
    ),
    Rule(
        "error-counters",
        MessagePattern(" ".join(f"543{digit:X}" for digit in range(1, 14)), "...: node...(NodeGUID"),
        WARNING,
        "Error counters ({counter}) increased at {where}",
        "SymbolErrorCounter, PortRcvErrors and LinkErrorRecoveryCounter indicate a cable fault; PortXmitDiscards and "
        "PortXmitWait indicate congestion",
        "Monitor the port with `perfquery`, and replace the cable if physical errors keep increasing",
        location_fields="guid port",
    ),
)

PORT_FLAPPED = Rule(
    "port-bounced",
    None,
    INFO,
    "The SM temporarily removed {where} from the subnet",
    "A reboot causes this once. A loose or failing cable causes it repeatedly",
    "If no maintenance explains it, reseat or replace the cable",
    escalate_if=build_burst_predicate(3),
    escalated_summary="A link is flapping: {where} was repeatedly removed and rediscovered",
    caused_by="own-port-down",
)
ISL_CHANGED = Rule(
    "cable-changed",
    None,
    WARNING,
    "An inter-switch link went down or came up: {where}",
    "The switches at both ends sent trap 128 at the same time",
    "Check its state with `iblinkinfo`. If no maintenance explains it, reseat or replace the cable",
)
