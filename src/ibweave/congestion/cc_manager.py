"""Programs congestion control from the cc_* keys.

These MADs are LID-routed, so they depend on the LFTs. They have their own request window and are sent
only while the master is idle, so a device that never responds delays nothing.
"""

import asyncio
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ibweave.config.options import Options
from ibweave.events import Alarm, EventLog
from ibweave.sm import error_codes
from ibweave.sm.status import StatusPublisher
from ibweave.subnet.gmp import build_gmp_packets
from ibweave.subnet.snapshot import Snapshot
from ibweave.transport.port import Channel, Port, Registration
from ibweave.transport.request_window import RequestWindow, WindowLimits
from ibweave.transport.requests import NO_REPLY, Requests
from ibweave.util.arrays import Ints
from ibweave.util.backoff import compute_backoff
from ibweave.util.clock import wait_for_event
from ibweave.wire.congestion import (
    CCT_ENTRIES_PER_BLOCK,
    CLASS_VERSION,
    CaCongestionEntry,
    CaCongestionSetting,
    CctBlockHeader,
    CctEntry,
    CongestionAttribute,
    CongestionMad,
    SwitchCongestionSetting,
)
from ibweave.wire.mad import MadClass, Method, Status
from ibweave.wire.smp import NodeInfo, NodeType

PORT_BATCH_SIZE = 512
FIRST_RETRY_DELAY_S = 1.0  # after a timeout; doubles with each retry
MAX_RETRY_DELAY_S = 600.0


class CcSetting(NamedTuple):
    node_type: NodeType  # of the devices that get it
    attribute: CongestionAttribute
    modifier: int
    data: bytes


def build_cc_settings(options: Options) -> list[CcSetting]:
    """Return the settings in write order: a CA's table precedes the settings that index it."""
    if not options.congestion_control:
        return []
    cct_entries = [
        CctEntry.pack(shift=shift, multiplier=multiplier) for shift, multiplier in options.cc_cct or [(0, 0)]
    ]
    blocks = [
        CctBlockHeader.pack(last_index=len(cct_entries) - 1)
        + b"".join(cct_entries[start : start + CCT_ENTRIES_PER_BLOCK])
        for start in range(0, len(cct_entries), CCT_ENTRIES_PER_BLOCK)
    ]
    return [
        *(
            CcSetting(NodeType.CA, CongestionAttribute.TABLE, block_number, block)
            for block_number, block in enumerate(blocks)
        ),
        CcSetting(NodeType.CA, CongestionAttribute.CA_SETTING, 0, _build_ca_setting(options)),
        CcSetting(NodeType.SWITCH, CongestionAttribute.SWITCH_SETTING, 0, _build_switch_setting(options)),
    ]


def _build_ca_setting(options: Options) -> bytes:
    sl_entries = CaCongestionEntry.pack_rows(
        len(options.cc_ca_cong_setting_ccti_timer),
        timer=options.cc_ca_cong_setting_ccti_timer,
        increase=options.cc_ca_cong_setting_ccti_increase,
        trigger_threshold=options.cc_ca_cong_setting_trigger_threshold,
        minimum=options.cc_ca_cong_setting_ccti_min,
    )
    port_control, control_map = options.cc_ca_cong_setting_port_control, options.cc_ca_cong_setting_control_map
    return CaCongestionSetting.pack(port_control=port_control, control_map=control_map) + sl_entries.tobytes()


def _build_switch_setting(options: Options) -> bytes:
    shift, multiplier = options.cc_sw_cong_setting_credit_starvation_return_delay
    return SwitchCongestionSetting.pack(
        control_map=options.cc_sw_cong_setting_control_map,
        victim_mask=options.cc_sw_cong_setting_victim_mask,
        credit_mask=options.cc_sw_cong_setting_credit_mask,
        threshold=options.cc_sw_cong_setting_threshold,
        packet_size=options.cc_sw_cong_setting_packet_size,
        starvation_threshold=options.cc_sw_cong_setting_credit_starvation_threshold,
        starvation_return_delay=int.from_bytes(CctEntry.pack(shift=shift, multiplier=multiplier)),
        marking_rate=options.cc_sw_cong_setting_marking_rate,
    )


class CongestionControlManager:
    """Must be constructed inside the event loop."""

    def __init__(self, port: Port, options: Options, event_log: EventLog, status_publisher: StatusPublisher) -> None:
        self._port = port
        self._options = options
        self._event_log = event_log
        self._status_publisher = status_publisher
        self._pending_ports: dict[CcSetting, set[int]] = {}  # the end ports that still lack each setting
        self._rejections: dict[CcSetting, dict[int, int]] = {}  # the status, by end port
        self._reinitialized_ports: set[int] = set()
        self._wakeup_event = asyncio.Event()
        status_publisher.listeners.append(self._wake_on_change)
        if options.congestion_control:
            _ = self._sender  # fail at startup if the management class cannot be registered

    def add_reinitialized_ports(self, ports: list[int]) -> None:
        """Program `ports` again after the next snapshot, because they came up or were reset."""
        self._reinitialized_ports.update(ports)

    async def run(self) -> None:
        """Program pending settings until cancelled."""
        retry_delay_s = FIRST_RETRY_DELAY_S
        while True:
            await wait_for_event(self._wakeup_event, retry_delay_s if any(self._pending_ports.values()) else None)
            await self._status_publisher.wait_until_idle()
            try:
                if snapshot := self._status_publisher.current.snapshot:
                    retry_delay_s = (
                        FIRST_RETRY_DELAY_S
                        if self._update_pending_ports(snapshot)
                        else compute_backoff(retry_delay_s, FIRST_RETRY_DELAY_S, MAX_RETRY_DELAY_S)
                    )
                    await self._write_pending_settings()
                else:
                    self._pending_ports, self._rejections = {}, {}
                self._update_alarms()
            except Exception as error:
                self._event_log.log_internal_error("programming congestion control", error)

    @cached_property
    def _sender(self) -> tuple[Channel, RequestWindow]:
        options, channel = self._options, self._port.open(Registration(MadClass.CONGESTION, CLASS_VERSION))
        limits = WindowLimits(options.cc_max_outstanding_mads, options.transaction_timeout, options.transaction_retries)
        return channel, RequestWindow(channel, limits)

    def _wake_on_change(self) -> None:
        snapshot = self._status_publisher.current.snapshot
        if not snapshot or snapshot.config.options is not self._options or self._reinitialized_ports:
            self._wakeup_event.set()

    def _update_pending_ports(self, snapshot: Snapshot) -> bool:
        """Compute which ports lack each setting. Return whether any of that work is new."""
        fabric, self._options = snapshot.fabric, snapshot.config.options
        reinitialized_ports, self._reinitialized_ports = self._reinitialized_ports, set()
        previous, end_ports = self._pending_ports, fabric.get_end_ports()
        node_types = NodeInfo.node_type.get_column(fabric.node_info)[fabric.port_node[end_ports]]
        self._pending_ports = {}
        for setting in build_cc_settings(self._options):
            devices = set(end_ports[node_types == setting.node_type].tolist())
            self._pending_ports[setting] = devices & (previous.get(setting, devices) | reinitialized_ports)
        self._rejections = {
            setting: {port: status for port, status in self._rejections.get(setting, {}).items() if port not in pending}
            for setting, pending in self._pending_ports.items()
        }
        return bool(reinitialized_ports or self._pending_ports.keys() - previous.keys())

    async def _write_pending_settings(self) -> None:
        unresponsive_ports: set[int] = set()
        for setting, pending in self._pending_ports.items():
            target_ports = np.array(sorted(pending - unresponsive_ports), np.int64)
            for start in range(0, len(target_ports), PORT_BATCH_SIZE):
                await self._status_publisher.wait_until_idle()
                if not (snapshot := self._status_publisher.current.snapshot):
                    return
                ports = target_ports[start : start + PORT_BATCH_SIZE]
                statuses = await self._send_setting(snapshot, setting, ports)
                for port, status in zip(ports.tolist(), statuses.tolist(), strict=True):
                    if status in (NO_REPLY, Status.BUSY):
                        unresponsive_ports.add(port)
                        continue
                    pending.remove(port)
                    if status:
                        self._rejections[setting][port] = status

    async def _send_setting(self, snapshot: Snapshot, setting: CcSetting, ports: Ints) -> Ints:
        channel, window = self._sender
        header = CongestionMad.pack(
            base_version=1,
            mad_class=MadClass.CONGESTION,
            class_version=CLASS_VERSION,
            method=Method.SET,
            attribute=setting.attribute,
            modifier=setting.modifier,
            cc_key=self._options.cc_key,
        )
        mad = (header[: CongestionMad.payload.span.start] + setting.data).ljust(CongestionMad.size, b"\0")
        packets = build_gmp_packets(snapshot, channel.get_agent_id(MadClass.CONGESTION), mad, ports)
        return (await window.exchange(Requests(ports, packets.__getitem__, CongestionMad.attribute.span))).status

    def _update_alarms(self) -> None:
        faults = {port: "does not answer" for pending in self._pending_ports.values() for port in pending}
        for rejections in self._rejections.values():
            faults |= {port: f"rejects, with status {status:#x}," for port, status in rejections.items()}
        alarms = {}
        if snapshot := self._status_publisher.current.snapshot:
            alarms = {
                port: Alarm(f"{snapshot.fabric.format_link(port)} {fault} its congestion control settings", (port,))
                for port, fault in sorted(faults.items())
                if snapshot.fabric.present[port]
            }
        self._event_log.set_active_alarms(error_codes.CC_SET_FAILED, alarms)
