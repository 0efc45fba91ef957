"""Describes, by topic, the changes that a dry run has computed."""

from collections.abc import Iterator

import numpy as np

from ibweave.sm.configure.ports.port_state import get_inactive_ports
from ibweave.sm.configure.programmer import Report
from ibweave.sm.configure.report import describe_field_change, format_examples, format_ports
from ibweave.sm.configure.switch_config import compute_switch_lifetimes
from ibweave.sm.discovery.remote_sms import get_election_rank
from ibweave.sm.dry_run.nvidia_ports import describe_multi_plane_ports, describe_virtual_ports
from ibweave.sm.dry_run.runner import DryRunResult
from ibweave.util.formatting import format_count
from ibweave.wire.smp import (
    Capability,
    PortInfo,
    SMInfo,
    SmpAttribute,
    SMState,
    SwitchInfo,
)

SHARP_NODE_DESCRIPTION = "Aggregation Node"  # in the NodeDescription of a SHARP switch's internal CA

_SEPARATELY_REPORTED_FIELDS = (PortInfo.lid, PortInfo.client_reregister)


async def describe_changes(result: DryRunResult) -> Report:
    """Return the report lines by topic. A topic without lines would not change."""
    diff = _FabricDiff(result)
    topics: Report = {
        "Master": await diff.describe_election(),
        "LIDs": list(diff.describe_lids()),
        "Settings": list(diff.describe_settings()),
        "P_Keys": [],
        "Routes": [],
        "QoS": [],
        "Hosts": list(diff.describe_reregistration()),
    }
    for programmer, changes in result.plan.table_changes.items():
        for topic, lines in (await programmer.describe_changes(changes)).items():
            topics.setdefault(topic, []).extend(lines)
    if result.plan.has_routing_failed:
        topics["Routes"].append("Routing failed, so no link would become Active")
        del topics["QoS"]  # it depends on the routes
    elif result.context.options.congestion_control:
        topics["QoS"].append(
            "Congestion control would be set on every switch and host; their current settings were not read"
        )
    topics["NVIDIA"] = [
        *diff.describe_nvidia_features(),
        *await describe_virtual_ports(result.context),
        *await describe_multi_plane_ports(result.context),
    ]
    return topics


class _FabricDiff:
    def __init__(self, result: DryRunResult) -> None:
        self._context = result.context
        self._smp_client = result.context.smp_client
        self._remote_sms = result.remote_sms
        self._port_info_changes = result.plan.port_info_changes
        self._has_routing_failed = result.plan.has_routing_failed
        self._old = result.discovered_fabric
        self._new = result.context.fabric

    async def describe_election(self) -> list[str]:
        fabric, remote_sms, local_ports = self._old, self._remote_sms, np.array([self._context.fabric_state.local_port])
        lines = []
        replies = await self._smp_client.get(
            local_ports[fabric.has_capability(local_ports, Capability.IS_SM)], SmpAttribute.SM_INFO
        )
        for row in replies.data[replies.ok]:
            lines.append(
                f"The manager on this port {_format_sm_state(SMInfo(row))}; it must stop before ibweave starts"
            )
        for port, info in remote_sms.sm_info_by_port.items():
            suffix = f", and {reason}" if info and (reason := remote_sms.get_authentication_error(info)) else ""
            lines.append(f"The manager at {fabric.format_port(port)} {_format_sm_state(info)}{suffix}")

        candidates = [
            *remote_sms.get_ports_in_state(SMState.MASTER, SMState.STANDBY, SMState.DISCOVERING),
            int(local_ports[0]),
        ]
        untrusted_masters = set(remote_sms.get_ports_in_state(SMState.MASTER, trusted_only=False)).difference(
            candidates
        )
        sm_info_by_port, prefix = (
            remote_sms.get_all_sm_info(),
            f"ibweave, with priority {self._context.options.sm_priority}, would",
        )
        if untrusted_masters:
            outcome = f"{prefix} stand by, unless that master hands over"
        elif (best := max(candidates, key=lambda port: get_election_rank(sm_info_by_port[port]))) != local_ports[0]:
            outcome = f"{prefix} stand by for {fabric.format_port(best)}"
        else:
            return [f"{prefix} be master", *lines]
        return [outcome, *lines, "The rest is what it would change on taking over"]

    def describe_lids(self) -> Iterator[str]:
        end_ports = self._new.get_end_ports()
        old, new = PortInfo.lid.get_column(self._old.port_info[end_ports]), self._new.lid[end_ports]
        if unassigned_count := np.count_nonzero(old == 0):
            yield f"{format_count(int(unassigned_count), 'port')} would get a first LID"
        if len(moved := np.flatnonzero((old != 0) & (old != new))):
            yield f"{format_count(len(moved), 'port')} would get another LID, which breaks connections"
            yield from format_examples(
                f"{self._new.format_port(end_ports[index])}: {old[index]} -> {new[index]}" for index in moved
            )

    def describe_settings(self) -> Iterator[str]:
        old, new = self._old, self._new
        if not self._has_routing_failed and (activated_count := len(get_inactive_ports(self._context))):
            yield f"{format_count(activated_count, 'port')} would become Active"
        ports, unchanged, desired = self._port_info_changes
        current = old.port_info[ports]
        for field in PortInfo.fields.values():
            if field not in _SEPARATELY_REPORTED_FIELDS:
                old_values, set_values = field.get_uint64_column(current), field.get_uint64_column(desired)
                new_values = np.where(set_values == field.get_uint64_column(unchanged), old_values, set_values)
                yield from describe_field_change(new, field, ports, old_values, new_values)
        yield from describe_field_change(new, SwitchInfo.lifetime, *compute_switch_lifetimes(self._context))

        end_ports, port_info = new.get_end_ports(), old.port_info[new.get_end_ports()]
        hidden = end_ports[
            (PortInfo.m_key_protection.get_column(port_info) != 0) & (PortInfo.m_key.get_uint64_column(port_info) == 0)
        ]
        if len(hidden):
            yield f"A possibly unknown M_Key is read-protected on {format_ports(new, hidden)}"

    def describe_reregistration(self) -> Iterator[str]:
        ports, _, data = self._port_info_changes
        if len(reregistering_ports := np.unique(ports[PortInfo.client_reregister.get_column(data) == 1])):
            port_count = format_count(len(reregistering_ports), "port")
            yield f"{port_count} would be asked to register again, as by any new master"

    def describe_nvidia_features(self) -> Iterator[str]:
        fabric = self._old
        yield "A site that leaves NVIDIA's manager loses:"
        yield "  adaptive routing, hash-based forwarding and SHIELD: each LID has one fixed route"
        yield "  virtual ports: SR-IOV functions of ConnectX-4 and later adapters stay down"
        marker = SHARP_NODE_DESCRIPTION.encode()
        aggregation_node_count = sum(
            marker in bytes(text) for text in fabric.description[fabric.port_node[fabric.get_ca_ports()]]
        )
        aggregation_nodes = format_count(aggregation_node_count, "aggregation node")
        yield f"  SHARP: it is not enabled on switches; this fabric has {aggregation_nodes}"


def _format_sm_state(info: SMInfo | None) -> str:
    if info is None:
        return "does not answer"
    state = next((state.name for state in SMState if state == info.state), "in no known state")
    return f"is {state.lower().replace('_', ' ')}, with priority {info.priority}"
