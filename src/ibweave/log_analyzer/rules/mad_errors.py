"""Rules for MADs that failed to send, timed out, or received an error status."""

from ibweave.log_analyzer.parsing.field_extractors import EventFields
from ibweave.log_analyzer.parsing.message_patterns import MessagePattern
from ibweave.log_analyzer.rules.rule import ERROR, INFO, WARNING, Rule, build_burst_predicate, is_unresolved
from ibweave.log_analyzer.rules.state_changes import ROUTE, SMP_DUMP
from ibweave.wire.mad import RESPONSE_BIT, MadClass, Method, Status
from ibweave.wire.smp import SmpAttribute

POLLS_BEFORE_TAKEOVER = 5  # polling_retry_number defaults to 4

TIMED_OUT = MessagePattern(
    "5409 5410 5411 5412 3113 3119 3120 1A06",
    "Send completed with error|DR SMP|class 0x|Failed to obtain request madw for timed out MAD|MAD completed in error"
    "|Set method failed|Timeout while getting attribute|MAD transaction completed in error",
    continuations=(ROUTE, SMP_DUMP),
    chained=True,
)
SEND_FAILED = MessagePattern(
    "5430 3E03 3E04 4C04",
    "Send failed|Send p_madw|MAD send failed|osm_vendor_send failed|...method failed for attribute",
    continuations=(TIMED_OUT, SMP_DUMP),
    chained=True,
)
ERROR_STATUS = MessagePattern(
    "3111 0F10",
    "Received MAD with error status|Error status|Received error status for",
    continuations=(SMP_DUMP, ROUTE),
)


def _is_master_poll(fields: EventFields) -> bool:
    return fields.attribute_id == SmpAttribute.SM_INFO and fields.context.is_standby


def _is_sa_response(fields: EventFields) -> bool:
    return fields.is_sa_mad and bool((fields.method or 0) & RESPONSE_BIT)


def _has_no_location(fields: EventFields) -> bool:
    return fields.route is None and not fields.lid


RULES = (
    Rule(
        "unacknowledged-reply",
        TIMED_OUT,
        WARNING,
        "SA table responses ({request}) were not acknowledged by {where}",
        "A table is sent in RMPP segments, which the client must acknowledge. These clients timed out, exited or do "
        "not support RMPP. The 'failed to obtain request madw' line is the same event: a response has no request to "
        "look up",
        "The fabric is not at fault. If applications on those hosts miss responses, check their InfiniBand stack",
        condition=_is_sa_response,
        location_fields="lid",
    ),
    Rule(
        "unacknowledged-report",
        TIMED_OUT,
        INFO,
        "Subscribers at {where} did not acknowledge SA Reports",
        "A client subscribed to traps, then exited or stopped receiving. This is harmless to the fabric",
        "No action required, unless it continues: then restart the subscriber there, often srp_daemon",
        condition=lambda fields: fields.is_sa_mad or fields.method == Method.REPORT,
        location_fields="lid",
    ),
    Rule(
        "counters-unanswered",
        TIMED_OUT,
        WARNING,
        "PMA queries to {where} timed out",
        "The port was down, or its PMA is unresponsive. Data traffic does not depend on the PMA",
        "Query the port with `perfquery`",
        condition=lambda fields: fields.mad_class == MadClass.PERFORMANCE,
        location_fields="lid",
    ),
    Rule(
        "master-silent",
        TIMED_OUT,
        WARNING,
        "The master SM at {where} stopped responding to this standby's SMInfo polls",
        "The master crashed, hung or was disconnected. A standby takes over after polling_retry_number consecutive "
        "polls fail, unless the failed master's port still has IsSM set or some polls succeed",
        "Read the master's log. If `sminfo` finds no master, stop the old master and restart the standby",
        condition=_is_master_poll,
        location_fields="route lid",
        escalate_if=lambda statistics: statistics.peak_count >= POLLS_BEFORE_TAKEOVER and not statistics.recovered,
        escalated_summary="The master SM at {where} does not respond to SMInfo polls, and this standby never took over",
    ),
    Rule(
        "silent-manager",
        TIMED_OUT,
        WARNING,
        "SMInfo Get always times out at {where}",
        "The port has IsSM set, but no SM responds: it hung, or exited without clearing IsSM. Each sweep waits for "
        "the timeout, and then continues",
        "Stop or restart the SM there. If there is none, reload that host's InfiniBand driver",
        condition=lambda fields: fields.attribute_id == SmpAttribute.SM_INFO,
        location_fields="route lid",
        caused_by="failover master-silent own-port-down",
    ),
    Rule(
        "timeout-somewhere",
        TIMED_OUT,
        WARNING,
        "{request} requests time out repeatedly at a location that is not logged",
        "A port has its link up but does not respond, and discovery cannot continue through it. This log does not "
        "identify the port. {route_hint}",
        "Run `ibnetdiscover`, which prints the route of each request that fails, and check the cable at its last hop",
        condition=_has_no_location,
        escalate_if=is_unresolved,
        caused_by="own-port-down",
        is_conclusive=False,
    ),
    Rule(
        "write-unanswered",
        TIMED_OUT,
        WARNING,
        "{request} timed out at {where}",
        "The device stopped responding while it was being configured: it was reset or disconnected, the link drops "
        "packets, or it has a different M_Key. The subnet does not come up until the Set succeeds",
        "Check that device and the error counters of its link, and compare m_key with the previous SM's",
        condition=lambda fields: fields.is_set,
        location_fields="route lid",
        per_location=True,
        escalate_if=is_unresolved,
        caused_by="own-port-down timeout",
        is_conclusive=False,
    ),
    Rule(
        "timeout",
        TIMED_OUT,
        WARNING,
        "{request} timed out at {where}",
        "The link is up but the remote node does not respond, so it is not managed. Usually a host is booting or "
        "hung, or the cable is faulty. An M_Key mismatch has the same symptom, but OpenSM suggests that for every "
        "timeout",
        "Check that node, then reseat or replace the cable. `smpquery -D nodeinfo ROUTE` repeats the request",
        location_fields="route lid",
        per_location=True,
        escalate_if=is_unresolved,
        caused_by="own-port-down timeout",
        is_conclusive=False,
    ),
    Rule(
        "send-failed-but-answered",
        SEND_FAILED,
        ERROR,
        "A send ({request}) failed with {error} although its response arrived",
        "The MAD was transmitted, so the error is spurious: a bug in the SM or in libibumad, not a fabric fault. The "
        "response frees the request while the error path still uses it, which can crash the SM",
        "Upgrade OpenSM and libibumad together",
        condition=lambda fields: fields.context.has_response,
    ),
    Rule(
        "reply-not-sent",
        SEND_FAILED,
        INFO,
        "The kernel rejected some SA responses ({error})",
        "A client retransmitted its query while the first response was in flight, and the duplicate was rejected. "
        "This is harmless",
        "No action required, unless clients time out: then the SA is slow, or their timeouts are too short",
        condition=lambda fields: _is_sa_response(fields) and fields.contains_any("invalidargument"),
    ),
    Rule(
        "send-failed",
        SEND_FAILED,
        WARNING,
        "A send on the SM's local HCA failed with {error}",
        "The MAD was not transmitted: the local port or its driver was down, resetting or out of memory",
        "Read `dmesg` and `ibstat` on the SM's host",
        escalate_if=is_unresolved,
        caused_by="own-port-down",
        is_conclusive=False,
    ),
    Rule(
        "manager-busy",
        ERROR_STATUS,
        INFO,
        "The SM at {where} was not ready for a handover",
        "ibweave responds to HANDOVER with status Busy until it is in STANDBY. The master continues serving, and "
        "retries",
        "No action required, unless the handover never completes: then read that SM's log",
        condition=lambda fields: fields.attribute_id == SmpAttribute.SM_INFO and fields.status_number == Status.BUSY,
        location_fields="route lid",
    ),
    Rule(
        "master-stopped",
        ERROR_STATUS,
        WARNING,
        "No SM answers SMInfo at {where}",
        "The port responds, but the SM that ran there has stopped, so its kernel rejects SMInfo with status {status}",
        "If `sminfo` finds no master, start an SM",
        condition=lambda fields: (
            fields.attribute_id == SmpAttribute.SM_INFO and fields.status_number == Status.UNSUPPORTED_ATTRIBUTE
        ),
        location_fields="route lid",
    ),
    Rule(
        "refused",
        ERROR_STATUS,
        WARNING,
        "{request} was rejected with status {status} by {where}",
        "The device does not support the attribute, or rejects a value in it. For PortInfo, a link state change "
        "during a sweep causes this once; a rejection in every sweep indicates a setting that the firmware does not "
        "support",
        "If it repeats, update that device's firmware, or disable the option that sets this attribute",
        location_fields="route lid",
        escalate_if=lambda statistics: statistics.peak_count >= 3 and not statistics.recovered,
        is_conclusive=False,
    ),
    Rule(
        "already-active",
        MessagePattern("", "Received error status 0x...during ACTIVE transition"),
        INFO,
        "A port received the Set to PortState Active twice",
        "The first response was late, so the request was retransmitted. This is harmless",
        "No action required",
    ),
    Rule(
        "late-reply",
        MessagePattern("5413 541A", "Failed to obtain request madw for received MAD|Response MAD validation failed"),
        INFO,
        "Responses arrived that matched no outstanding request",
        "They arrived after the request had timed out. A few are harmless",
        "If there are many, raise transaction_timeout or lower max_wire_smps",
        escalate_if=build_burst_predicate(20),
    ),
    Rule(
        "too-many-pending",
        MessagePattern("5401 5402", "evicting entry"),
        WARNING,
        "The SM's table of outstanding requests overflowed, so some were evicted",
        "Many requests are outstanding at once, as when subscribers or a part of the fabric stop responding",
        "Resolve the timeouts first. The environment variable OSM_UMAD_MAX_PENDING enlarges the table",
    ),
    Rule(
        "receive-failed",
        MessagePattern("5404 5406", "recv error on"),
        WARNING,
        "A receive on the SM's local HCA failed",
        "The driver was unloaded or the HCA was reset while the SM was running",
        "Read `dmesg` on the SM's host, and restart the SM",
        escalate_if=is_unresolved,
    ),
    Rule(
        "unknown-far-end",
        MessagePattern("3315 0108", "Unknown remote side for node", continuations=(ROUTE,)),
        WARNING,
        "The remote port of {where} does not respond",
        "The link is up, but discovery received no response across it: a hung or booting host, or a faulty cable",
        "Check the device that is connected there",
        location_fields="guid port route",
        caused_by="timeout write-unanswered own-port-down timeout-somewhere",
        is_conclusive=False,
    ),
    Rule(
        "bring-up-failed",
        MessagePattern("331D", "Errors during initialization|LFT of switch...is not up to date", chained=True),
        WARNING,
        "A sweep ended without bringing the subnet up",
        "A Set to a device failed. The SM repeats the sweep until all Sets succeed",
        "Find the failed Set just before this message in opensm.log",
        escalate_if=is_unresolved,
        caused_by="write-unanswered refused send-failed timeout-somewhere timeout duplicate-guid own-port-down",
    ),
)

FAILOVER = Rule(
    "failover",
    None,
    WARNING,
    "The master SM stopped, and this standby took over after its polls failed at {where}",
    "The standby's SMInfo polls of the master failed, which is how a failover normally begins",
    "If the master's stop was not planned, read its log",
)
