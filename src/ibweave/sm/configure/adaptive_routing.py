"""Keeps adaptive routing (AR) disabled: NVIDIA's SM leaves port groups in the switches that no verification covers.

A pass reads a switch that an SM has configured, and disables AR before the first LFT Set. A switch in its power-on
state has no groups, so it is read in the background, where a device that ignores vendor attributes delays nothing.
A failure is an alarm and never a quarantine, which would cut off the switch's hosts and still leave AR enabled.
"""

import asyncio
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ibweave.events import Alarm
from ibweave.fabric.builder import MELLANOX_VENDOR_ID
from ibweave.sm import error_codes
from ibweave.sm.attributes.switch_info import get_switch_field
from ibweave.sm.configure.programmer import AuditScope, PassInputs, Phase, Report, TableProgrammer
from ibweave.sm.configure.report import format_ports
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.sm.status import StatusPublisher
from ibweave.transport.requests import NO_REPLY
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.util.clock import wait_for_event
from ibweave.wire.mad import MAX_UNICAST_LID
from ibweave.wire.nvidia import AR_FEATURE_NAMES, CAPABILITIES_MODIFIER, ARInfo, GeneralCapabilities
from ibweave.wire.smp import NodeInfo, PortInfo, SmpAttribute, SwitchInfo

VENDOR_IDS = (MELLANOX_VENDOR_ID, 0x119F)  # Bull's switches have Mellanox chips
DEVICE_IDS_WITHOUT_AR = (0, 0xA87C, 0xB924)  # unspecified, InfiniScale, InfiniScale III; any other is queried
NO_RESPONSE = "did not answer when its adaptive routing state was read"
RETRY_INTERVAL_S = 10.0
BACKGROUND_BATCH_SIZE = 16  # the Gets may time out, and the rest of the SMP window must stay free for repairs


class ArChanges(NamedTuple):
    enabled: dict[int, ARInfo]  # by port 0
    failures: dict[int, str]  # by port 0: why AR is not known to be disabled


class _ArReading(NamedTuple):
    enabled: dict[int, ARInfo]
    failures: dict[int, str]
    ignoring_switches: Ints  # they answer NodeInfo, but GeneralInfo times out


class AdaptiveRoutingProgrammer(TableProgrammer[ArChanges]):
    table_name = "ARInfo"
    read_phase = Phase.BEFORE_ROUTING
    write_phases = (Phase.AFTER_ROUTING,)

    def __init__(self, context: SmContext, status_publisher: StatusPublisher) -> None:
        self._context = context
        self._status_publisher = status_publisher
        self._enabled: dict[int, ARInfo] = {}  # read by a pass, and not written yet
        self._failures: dict[int, str] = {}
        self._deferred_switches: set[int] = set()
        self._background_event = asyncio.Event()

    async def read_current(self, inputs: PassInputs) -> None:
        """Read the switches that are new, were reset or failed an audit."""
        fabric_state = self._context.fabric_state
        switches = fabric_state.get_pending_ports(PendingWork.READ_AR_INFO)
        if not len(switches):
            return
        fabric_state.clear_pending(switches, PendingWork.READ_AR_INFO)
        for switch in switches.tolist():
            self._enabled.pop(switch, None)
            self._failures.pop(switch, None)
        if not len(switches := self._filter_candidates(switches)):
            return
        is_configured = self._is_configured(switches)
        reading = await self._read_switches(switches[is_configured])
        self._enabled |= reading.enabled
        self._failures |= reading.failures
        self._deferred_switches.update(switches[~is_configured].tolist(), reading.ignoring_switches.tolist())
        self._background_event.set()

    def compute_changes(self, inputs: PassInputs) -> ArChanges | None:
        return ArChanges(self._enabled.copy(), self._failures.copy()) if self._enabled or self._failures else None

    async def apply_changes(self, changes: ArChanges, phase: Phase) -> bool:
        self._failures |= await self._disable_features(changes.enabled)
        self._enabled.clear()
        return True

    async def describe_changes(self, changes: ArChanges) -> Report:
        fabric = self._context.fabric
        switches_by_features = defaultdict(list)
        for switch, info in changes.enabled.items():
            switches_by_features[_format_features(info)].append(switch)
        lines = [
            f"Would disable {features} on {format_ports(fabric, np.array(switches))}"
            for features, switches in switches_by_features.items()
        ]
        lines += [
            f"The subnet would not be reported as up: {fabric.format_port(switch)} {reason}"
            for switch, reason in changes.failures.items()
        ]
        return {"Routes": lines}

    async def audit(self, scope: AuditScope) -> Ints:
        reading = await self._read_switches(self._filter_candidates(scope.switches))
        return np.array(sorted(reading.enabled.keys() - self._failures.keys()), np.int64)

    def invalidate_ports(self, ports: Ints) -> None:
        self._context.fabric_state.set_pending(ports, PendingWork.READ_AR_INFO)

    def update_alarms(self) -> list[Alarm]:
        """Update and return the alarms of the present switches on which AR may be enabled."""
        fabric = self._context.fabric
        self._failures = {switch: reason for switch, reason in self._failures.items() if fabric.present[switch]}
        alarms = {
            switch: Alarm(f"{fabric.format_port(switch)} {reason}", (switch,))
            for switch, reason in self._failures.items()
        }
        self._context.event_log.set_active_alarms(error_codes.ADAPTIVE_ROUTING_ENABLED, alarms)
        return list(alarms.values())

    async def run(self) -> None:
        """Read the deferred switches and retry the failed ones, until cancelled."""
        while True:
            await wait_for_event(self._background_event, RETRY_INTERVAL_S)
            await self._status_publisher.wait_until_idle()
            switches = np.array(sorted(self._deferred_switches | self._failures.keys()), np.int64)
            for start in range(0, len(switches), BACKGROUND_BATCH_SIZE):
                await self._status_publisher.wait_until_idle()
                await self._recheck_switches(switches[start : start + BACKGROUND_BATCH_SIZE])

    async def _recheck_switches(self, switches: Ints) -> None:
        context = self._context
        switches = switches[~context.fabric_state.is_unreachable_by_smp(switches)]  # these stay due
        self._deferred_switches.difference_update(switches.tolist())
        switches = self._filter_candidates(switches)
        reading = await self._read_switches(switches)
        failures = reading.failures | await self._disable_features(reading.enabled)
        previous_failures = self._failures.copy()
        for switch in switches.tolist():
            if (reason := self._failures.pop(switch, NO_RESPONSE)) == NO_RESPONSE:
                continue
            if switch in reading.ignoring_switches or failures.get(switch) == NO_RESPONSE:
                failures[switch] = reason  # it has advertised AR, so only an answer clears its failure
        self._failures |= failures
        if len(reading.ignoring_switches):
            text = f"GeneralInfo times out on {format_ports(context.fabric, reading.ignoring_switches)}"
            context.event_log.log_problem(error_codes.ADAPTIVE_ROUTING_UNKNOWN, text)
        if self._failures != previous_failures:
            self._status_publisher.has_unreported_changes = True
            context.wakeup_event.set()

    def _filter_candidates(self, switches: Ints) -> Ints:
        """Return the present `switches` whose NodeInfo allows for AR. No other device gets a vendor attribute."""
        fabric = self._context.fabric
        node_info = fabric.node_info[fabric.port_node[switches]]
        is_candidate = np.isin(NodeInfo.vendor_id.get_column(node_info), VENDOR_IDS)
        is_candidate &= ~np.isin(NodeInfo.device_id.get_column(node_info), DEVICE_IDS_WITHOUT_AR)
        return switches.compress(is_candidate & fabric.present[switches])

    def _is_configured(self, switches: Ints) -> Mask:
        """Return which `switches` have received a LID or an LFT since their power-on, or carry traffic."""
        fabric = self._context.fabric
        lids = PortInfo.lid.get_column(fabric.port_info[switches])
        has_lid = (lids > 0) & (lids <= MAX_UNICAST_LID)
        has_lft = get_switch_field(fabric, switches, SwitchInfo.linear_top) > 0
        return has_lid | has_lft | self._context.fabric_state.has_active_link(switches)

    async def _read_switches(self, switches: Ints) -> _ArReading:
        smp_client = self._context.smp_client
        general_info = await smp_client.get(switches, SmpAttribute.GENERAL_INFO, CAPABILITIES_MODIFIER)
        is_capable = general_info.ok & (GeneralCapabilities.adaptive_routing.get_column(general_info.data) == 1)
        enabled, failures = await self._read_ar_info(switches[is_capable])
        timed_out = switches[general_info.status == NO_REPLY]
        is_responsive = (await smp_client.get(timed_out, SmpAttribute.NODE_INFO)).ok
        return _ArReading(
            enabled, failures | dict.fromkeys(timed_out[~is_responsive].tolist(), NO_RESPONSE), timed_out[is_responsive]
        )

    async def _read_ar_info(self, switches: Ints) -> ArChanges:
        replies = await self._context.smp_client.get(switches, SmpAttribute.AR_INFO)
        is_enabled = replies.ok & _has_enabled_feature(replies.data)
        return ArChanges(
            dict(zip(switches[is_enabled].tolist(), map(ARInfo, replies.data[is_enabled]), strict=True)),
            dict.fromkeys(switches[~replies.ok].tolist(), "supports adaptive routing, but its ARInfo cannot be read"),
        )

    async def _disable_features(self, enabled: dict[int, ARInfo]) -> dict[int, str]:
        """Clear the enable bits and keep every other field. Return the failures, which only the read-back decides."""
        context = self._context
        switches = np.array([switch for switch in enabled if context.fabric.present[switch]], np.int64)
        if not len(switches):
            return {}
        data = np.array([np.frombuffer(enabled[switch].data, np.uint8) for switch in switches.tolist()])
        for field in AR_FEATURE_NAMES:
            field.set_column(data, 0)
        await context.smp_client.set(switches, SmpAttribute.AR_INFO, 0, data)
        still_enabled, failures = await self._read_ar_info(switches)
        for switch, info in still_enabled.items():
            failures[switch] = f"keeps {_format_features(info)} enabled after a Set of ARInfo"
        if len(disabled := np.setdiff1d(switches, list(failures))):
            context.event_log.log_info(f"Disabled adaptive routing on {format_ports(context.fabric, disabled)}")
        return failures


def _has_enabled_feature(rows: Rows) -> Mask:
    mask: Mask = np.any([field.get_column(rows) for field in AR_FEATURE_NAMES], axis=0)
    return mask


def _format_features(info: ARInfo) -> str:
    return ", ".join(name for field, name in AR_FEATURE_NAMES.items() if field.get(info.data))
