"""The state, rate and load of each link, from the topology view, the port counters and the active alarms."""

from collections.abc import Iterator

import numpy as np

from ibweave.api import models
from ibweave.api.context import ApiContext
from ibweave.api.topology_view import TopologyView
from ibweave.events import Severity
from ibweave.fabric.model import NONE, pad_to_length
from ibweave.perfmgr import error_codes as perfmgr_error_codes
from ibweave.perfmgr.counter_table import COLUMN_BY_COUNTER
from ibweave.perfmgr.thresholds import THRESHOLDS
from ibweave.sm.status import SmStatus
from ibweave.util.arrays import Floats, Ints
from ibweave.wire.pma import BYTES_PER_WORD
from ibweave.wire.rates import format_link_rate
from ibweave.wire.smp import PortInfo, PortState

LINK_STATES = ("up", "congested", "slow", "errors", "starting", "drained", "down")  # the last that applies is shown
UP, CONGESTED, SLOW, ERRORS, STARTING, DRAINED, DOWN = range(len(LINK_STATES))
ERROR_COLUMNS = [
    COLUMN_BY_COUNTER[threshold.counter]
    for threshold in THRESHOLDS
    if threshold.code is perfmgr_error_codes.ERRORS_RISING
]
BATCH_SIZE = 256

_LINK_STATE_BY_CODE = {perfmgr_error_codes.CONGESTION: CONGESTED, perfmgr_error_codes.DEGRADED_LINK: SLOW}


class LinkStatus:
    """Arrays indexed by link."""

    def __init__(self, api_context: ApiContext, sm_status: SmStatus | None = None) -> None:
        """The topology and the alarms both come from `sm_status`, by default the current status."""
        sm_status = sm_status or api_context.status_publisher.current
        self.topology_view = topology_view = api_context.get_topology_view(sm_status)
        fabric = topology_view.fabric
        local_ports = topology_view.layout.local_ports
        remote_ports = topology_view.layout.remote_ports
        counter_table = api_context.service.perfmgr.counter_table
        self._totals = pad_to_length(counter_table.totals, fabric.port_count)
        rates = pad_to_length(counter_table.rates, fabric.port_count)
        transmit_gbps, receive_gbps = (
            rates[:, COLUMN_BY_COUNTER[name]].astype(np.float64) * BYTES_PER_WORD * 8 / 1e9
            for name in ("transmit_words", "receive_words")
        )
        # PerfMgr may have read only one end of a link.
        self.sent_gbps: Floats = (
            np.maximum(transmit_gbps[local_ports], receive_gbps[remote_ports]) * topology_view.connected
        )
        self.received_gbps: Floats = (
            np.maximum(transmit_gbps[remote_ports], receive_gbps[local_ports]) * topology_view.connected
        )
        self.gbps: Floats = fabric.get_link_gbps(local_ports) * topology_view.connected
        peak_gbps = np.maximum(self.sent_gbps, self.received_gbps)
        self.load: Ints = np.minimum(np.rint(100 * peak_gbps / np.maximum(self.gbps, 1)), 100).astype(np.int64)
        self.state = _compute_link_states(api_context, sm_status, topology_view)

    def build_link_records(self, ports: Ints) -> Iterator[models.Link]:
        """Yield a record for the link at each of `ports`, with that port as its `near` end."""
        fabric = self.topology_view.fabric
        layout = self.topology_view.layout
        for batch_start in range(0, len(ports), BATCH_SIZE):
            local_ports = ports[batch_start : batch_start + BATCH_SIZE]
            links = layout.link_by_port[local_ports]
            is_forward = layout.local_ports[links] == local_ports
            remote_ports = np.where(is_forward, layout.remote_ports[links], layout.local_ports[links])
            widths = PortInfo.width_active.get_column(fabric.port_info[local_ports])
            speeds = fabric.get_speed_codes(local_ports)
            rates = map(format_link_rate, widths.tolist(), speeds.tolist(), strict=True)
            yield from map(
                models.Link,
                build_port_references(self.topology_view, local_ports),
                build_port_references(self.topology_view, remote_ports),
                [LINK_STATES[state] for state in self.state[links].tolist()],
                [
                    rate if is_up else None
                    for rate, is_up in zip(rates, self.topology_view.connected[links].tolist(), strict=True)
                ],
                self.gbps[links].tolist(),
                self.load[links].tolist(),
                np.where(is_forward, self.sent_gbps[links], self.received_gbps[links]).round(3).tolist(),
                np.where(is_forward, self.received_gbps[links], self.sent_gbps[links]).round(3).tolist(),
                (self._totals[local_ports] + self._totals[remote_ports])[:, ERROR_COLUMNS].sum(axis=1).tolist(),
                strict=True,
            )


def build_port_references(topology_view: TopologyView, ports: Ints) -> list[models.PortReference]:
    names = topology_view.layout.names
    guids = topology_view.layout.guids
    fabric = topology_view.fabric
    columns = fabric.port_node[ports].tolist(), fabric.port_number[ports].tolist(), ports.tolist()
    return [
        models.PortReference(names[node], guids[node], port_number, port)
        for node, port_number, port in zip(*columns, strict=True)
    ]


def _compute_link_states(api_context: ApiContext, sm_status: SmStatus, topology_view: TopologyView) -> Ints:
    fabric = topology_view.fabric
    layout = topology_view.layout
    state_by_port = np.zeros(fabric.port_count, np.int64)
    for alarm in sm_status.alarms:
        if alarm.code in _LINK_STATE_BY_CODE or alarm.code.severity != Severity.INFO:
            for port in topology_view.find_ports(alarm.ports):
                state_by_port[port] = max(state_by_port[port], _LINK_STATE_BY_CODE.get(alarm.code, ERRORS))
    state_by_port[PortInfo.state.get_column(fabric.port_info) != PortState.ACTIVE] = STARTING
    states: Ints = np.maximum(state_by_port[layout.local_ports], state_by_port[layout.remote_ports])
    for guid, port_number in api_context.runtime_config.drains:
        if (port := topology_view.find_switch_port(guid, port_number)) != NONE:
            states[topology_view.get_links_at(port)] = DRAINED
    states[~topology_view.connected] = DOWN
    return states
