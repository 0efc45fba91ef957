"""Get and Set handlers of the subnet management attributes (IBA 14.2.5).

Each handler takes the SMP's arrival port, its AttributeModifier, and its data (None for a Get). It returns the
attribute's resulting value, or None if the modifier or a field is invalid.
"""

from collections.abc import Callable

from ibweave.fabric.model import NONE
from ibweave.sim.devices.hardware import Hardware, PortEvent
from ibweave.sim.devices.port_info_validation import PortInfoSetResult, PortRole, apply_port_info_set
from ibweave.sim.devices.tables import EMPTY_BLOCK, SL2VL_TABLE_SIZE
from ibweave.wire.mad import FIRST_MULTICAST_LID, MAX_UNICAST_LID
from ibweave.wire.nvidia import CAPABILITIES_MODIFIER, GeneralCapabilities
from ibweave.wire.smp import (
    DATA_SIZE,
    EXTENDED_SPEEDS_MODIFIER,
    GUIDS_PER_BLOCK,
    LIDS_PER_BLOCK,
    MLIDS_PER_BLOCK,
    PKEYS_PER_BLOCK,
    PORTS_PER_POSITION,
    Capability,
    NodeInfo,
    PhysicalState,
    PortInfo,
    PortState,
    SmpAttribute,
    SwitchInfo,
)

AttributeData = bytes | bytearray | None
Handler = Callable[[int, int, bytes | None], AttributeData]

_ALL_OUTPUTS, _ALL_INPUTS = 1 << 16, 1 << 17  # in an SL2VL modifier
_MELLANOX_PORT_INFO = 0xFF90
_LOCAL_PORT = PortInfo.local_port.span.start
_WRITABLE_SWITCH_INFO_FIELDS = (
    SwitchInfo.linear_top,
    SwitchInfo.default_port,
    SwitchInfo.default_multicast_port,
    SwitchInfo.default_multicast_other_port,
    SwitchInfo.lifetime,
)
_PORT_EVENT_BY_FIELD = (
    (PortInfo.gid_prefix, PortEvent.GIDS_CHANGED),
    (PortInfo.lid, PortEvent.LID_CHANGED),
    (PortInfo.sm_lid, PortEvent.SM_CHANGED),
)


class SmpAttributeHandlers:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._tables = hardware.tables
        self._fabric = hardware.fabric
        self._lft_capacities: list[int] = SwitchInfo.linear_cap.get_column(self._fabric.switch_info).tolist()
        self.block_write_hooks: list[Callable[[int, SmpAttribute, int], None]] = []  # node, attribute, block
        self.pkey_change_hooks: list[Callable[[int, tuple[int, ...]], None]] = []  # port, previous PKey table
        self.ca_handlers: dict[int, Handler] = {
            SmpAttribute.NODE_DESCRIPTION: self.handle_node_description,
            SmpAttribute.NODE_INFO: self.handle_node_info,
            SmpAttribute.GUID_INFO: self.handle_guid_info,
            SmpAttribute.PORT_INFO: self.handle_port_info,
            SmpAttribute.PKEY_TABLE: self.handle_pkey_table,
            SmpAttribute.SL_TO_VL: self.handle_sl2vl_table,
            SmpAttribute.VL_ARBITRATION: self.handle_vlarb_table,
            _MELLANOX_PORT_INFO: self.handle_mellanox_port_info,
        }
        self.switch_handlers = self.ca_handlers | {
            SmpAttribute.SWITCH_INFO: self.handle_switch_info,
            SmpAttribute.LINEAR_FORWARDING: self.handle_lft,
            SmpAttribute.MULTICAST_FORWARDING: self.handle_mft,
            SmpAttribute.GENERAL_INFO: self.handle_general_info,
            SmpAttribute.AR_INFO: self.handle_ar_info,
        }

    def handle_node_description(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        return bytes(self._fabric.description[self._hardware.port_node[arrival_port]].data)

    def handle_node_info(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        hardware = self._hardware
        info = bytearray(self._fabric.node_info[hardware.port_node[arrival_port]])
        info[NodeInfo.port_guid.span] = self._pack_port_guid(hardware.end_port_of[arrival_port])
        info[NodeInfo.local_port.span.start] = hardware.port_number[arrival_port]
        return info

    def handle_switch_info(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        hardware = self._hardware
        node = self._hardware.port_node[arrival_port]
        info = hardware.get_switch_info(node)
        if data:
            requested = SwitchInfo(data)
            if requested.linear_top >= self._lft_capacities[node]:
                return None
            if self._has_capability(arrival_port, Capability.MULTICAST_TOP):
                mlid_limit = FIRST_MULTICAST_LID + SwitchInfo.multicast_cap.get(info)
                if requested.multicast_top and not MAX_UNICAST_LID <= requested.multicast_top < mlid_limit:
                    return None
                SwitchInfo.multicast_top.put(info, requested.multicast_top)
            for field in _WRITABLE_SWITCH_INFO_FIELDS:
                field.put(info, field.get(data))
            if requested.port_state_change:
                SwitchInfo.port_state_change.put(info, 0)
            hardware.forwarding[node].extend_lft(requested.linear_top)
            hardware.lid_route_cache.clear()
        return bytes(info)

    def handle_port_info(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        hardware = self._hardware
        port = self._resolve_port(arrival_port, modifier & ~EXTENDED_SPEEDS_MODIFIER)
        sm_supports_extended_speeds = modifier >= EXTENDED_SPEEDS_MODIFIER
        if port == NONE or (sm_supports_extended_speeds and not self._has_capability(port, Capability.EXTENDED_SPEEDS)):
            return None
        set_result = None
        if data:
            current = bytes(hardware.get_port_info(port))
            set_result = apply_port_info_set(current, data, hardware.roles[port], sm_supports_extended_speeds)
            remote_port = hardware.link[port]
            if not set_result or (
                set_result.state == PortState.ACTIVE
                and remote_port != NONE
                and hardware.get_port_state(remote_port) < PortState.ARMED
            ):
                return None
            hardware.store_port_info(port, set_result.info)
            self._apply_state_change(port, set_result)
            if port in hardware.event_listeners:
                self._emit_port_events(port, current, set_result)
        info = bytearray(hardware.get_port_info(port))
        info[_LOCAL_PORT] = hardware.port_number[arrival_port]
        if set_result and set_result.reregister:
            PortInfo.client_reregister.put(info, 1)  # some HCAs echo this bit
        return info

    def _apply_state_change(self, port: int, set_result: PortInfoSetResult) -> None:
        hardware = self._hardware
        if set_result.physical_state:
            hardware.set_link_down(port)
            hardware.update_port_info(port, physical_state=set_result.physical_state)
            if set_result.physical_state == PhysicalState.POLLING:
                hardware.retrain_link(port)
        elif set_result.state == PortState.DOWN:
            hardware.reset_logical_link(port)
        elif set_result.state:
            hardware.set_port_state(port, set_result.state)

    def _emit_port_events(self, port: int, current: bytes, set_result: PortInfoSetResult) -> None:
        for field, event in _PORT_EVENT_BY_FIELD:
            if field.get(current) != field.get(set_result.info):
                self._hardware.emit_port_event(port, event)
        if set_result.state == PortState.ACTIVE:
            self._hardware.emit_port_event(port, PortEvent.ACTIVE)
        if set_result.reregister and self._has_capability(port, Capability.CLIENT_REREGISTER):
            self._hardware.emit_port_event(port, PortEvent.REREGISTER)

    def is_above_top(self, arrival_port: int, attribute: int, modifier: int) -> bool:
        """Return whether `modifier` selects an LFT or MFT block that starts above the switch's top."""
        info = self._hardware.get_switch_info(self._hardware.port_node[arrival_port])
        if attribute == SmpAttribute.MULTICAST_FORWARDING:
            return 0 < SwitchInfo.multicast_top.get(info) < FIRST_MULTICAST_LID + (modifier & 0x1FF) * MLIDS_PER_BLOCK
        return attribute == SmpAttribute.LINEAR_FORWARDING and modifier * LIDS_PER_BLOCK > SwitchInfo.linear_top.get(
            info
        )

    def handle_lft(self, arrival_port: int, block: int, data: bytes | None) -> AttributeData:
        hardware = self._hardware
        node = hardware.port_node[arrival_port]
        start = block * LIDS_PER_BLOCK
        if start >= self._lft_capacities[node]:
            return None
        tables = hardware.forwarding[node]
        if start >= len(tables.lft):
            tables.extend_lft(start)
        if not data:
            return tables.lft[start : start + LIDS_PER_BLOCK]
        tables.lft[start : start + LIDS_PER_BLOCK] = data
        hardware.lid_route_cache.clear()
        for hook in self.block_write_hooks:
            hook(node, SmpAttribute.LINEAR_FORWARDING, block)
        return data

    def handle_mft(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        hardware = self._hardware
        node = hardware.port_node[arrival_port]
        block = modifier & 0x1FF
        position = modifier >> 28
        capacity = SwitchInfo.multicast_cap.get(hardware.get_switch_info(node))
        if block * MLIDS_PER_BLOCK >= capacity or position * PORTS_PER_POSITION > hardware.port_counts[node]:
            return None
        blocks = hardware.forwarding[node].mft
        if data:
            blocks[block, position] = data
            self._tables.written_mft_blocks.add(block)
            hardware.lid_route_cache.clear()
            for hook in self.block_write_hooks:
                hook(node, SmpAttribute.MULTICAST_FORWARDING, block)
        return blocks.get((block, position), EMPTY_BLOCK)

    def handle_pkey_table(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        hardware = self._hardware
        node = self._hardware.port_node[arrival_port]
        port = self._resolve_switch_port(arrival_port, modifier >> 16)
        block = modifier & 0xFFFF
        if port == NONE:
            return None
        if hardware.roles[port] == PortRole.EXTERNAL:
            capacity = SwitchInfo.partition_enforcement_cap.get(hardware.get_switch_info(node))
        else:
            capacity = NodeInfo.partition_cap.get(self._fabric.node_info[node].data)
        if block * PKEYS_PER_BLOCK >= capacity:
            return None
        current = self._tables.pkeys[port]
        start = block * DATA_SIZE
        if data:
            table = (current[:start].ljust(start, b"\0") + data + current[start + DATA_SIZE :])[: 2 * capacity]
            if table.rstrip(b"\0") != current.rstrip(b"\0"):
                previous = self._tables.get_pkey_table(port)
                self._tables.pkeys[port] = current = table
                hardware.lid_route_cache.clear()
                hardware.emit_port_event(port, PortEvent.PKEYS_CHANGED)
                for hook in self.pkey_change_hooks:
                    hook(port, previous)
        return current[start : start + DATA_SIZE]

    def handle_guid_info(self, arrival_port: int, block: int, data: bytes | None) -> AttributeData:
        port = self._hardware.end_port_of[arrival_port]
        entry_count = PortInfo.guid_cap.get(self._hardware.get_port_info(port)) - block * GUIDS_PER_BLOCK
        if entry_count <= 0:
            return None
        if data:
            previous = self.handle_guid_info(arrival_port, block, None) or b""
            self._tables.guids.setdefault(port, {})[block] = data[: 8 * entry_count]
            if self.handle_guid_info(arrival_port, block, None) != previous[: 8 * entry_count]:
                self._hardware.emit_port_event(port, PortEvent.GIDS_CHANGED)
        current = self._tables.guids.get(port, {}).get(block, EMPTY_BLOCK)
        return current if block else self._pack_port_guid(port) + current[8:]

    def handle_sl2vl_table(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        hardware = self._hardware
        node = self._hardware.port_node[arrival_port]
        if not self._has_capability(arrival_port, Capability.SL_MAPPING):
            return None
        if node not in hardware.forwarding:
            modifier = _ALL_INPUTS
        elif modifier >> 16 and not (data and SwitchInfo.optimized_sl_to_vl.get(hardware.get_switch_info(node))):
            return None
        ports = hardware.get_node_ports(node)
        in_port_number = modifier >> 8 & 0xFF
        out_port = self._resolve_switch_port(arrival_port, modifier & 0xFF)
        if out_port == NONE or in_port_number >= len(ports):
            return None
        if data:
            sl2vl_tables = self._tables.sl2vl_tables
            new_table = data[:SL2VL_TABLE_SIZE]
            start = in_port_number * SL2VL_TABLE_SIZE
            for port in ports if modifier & _ALL_OUTPUTS else (out_port,):
                per_input = (
                    sl2vl_tables[port] * len(ports)
                    if len(sl2vl_tables[port]) == SL2VL_TABLE_SIZE
                    else sl2vl_tables[port]
                )
                sl2vl_tables[port] = (
                    new_table
                    if modifier & _ALL_INPUTS
                    else per_input[:start] + new_table + per_input[start + SL2VL_TABLE_SIZE :]
                )
            hardware.lid_route_cache.clear()
        return self._tables.get_sl2vl_table(in_port_number, out_port)

    def handle_vlarb_table(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        port = self._resolve_switch_port(arrival_port, modifier & 0xFF)
        block = modifier >> 16
        if port == NONE or not 1 <= block <= 4 or self._hardware.roles[port] == PortRole.BASE_PORT0:
            return None
        capacity = PortInfo.vl_arbitration_low_cap if block <= 2 else PortInfo.vl_arbitration_high_cap
        size = 2 * capacity.get(self._hardware.get_port_info(port)) - DATA_SIZE * ((block - 1) % 2)
        if size <= 0:
            return None
        if data:
            self._tables.vlarb_tables.setdefault(port, {})[block] = data[:size]
        return self._tables.vlarb_tables.get(port, {}).get(block, EMPTY_BLOCK)

    def handle_mellanox_port_info(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        """Handle the vendor attribute that OpenSM expects of Mellanox devices. All zeros means no FDR10 support."""
        return None if self._resolve_port(arrival_port, modifier & 0xFF) == NONE else EMPTY_BLOCK

    def handle_general_info(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        if data or modifier != CAPABILITIES_MODIFIER:
            return None
        node = self._hardware.port_node[arrival_port]
        return GeneralCapabilities.pack(adaptive_routing=node in self._tables.adaptive_routing)

    def handle_ar_info(self, arrival_port: int, modifier: int, data: bytes | None) -> AttributeData:
        state = self._tables.adaptive_routing.get(self._hardware.port_node[arrival_port])
        if not state or modifier or (data and not state.apply_set(data)):
            return None
        if data:
            self._hardware.lid_route_cache.clear()
        return state.info.data

    def _resolve_port(self, arrival_port: int, port_number: int) -> int:
        """Return the index of port `port_number`, or NONE if it is out of range. On a CA, 0 means `arrival_port`."""
        hardware = self._hardware
        node = self._hardware.port_node[arrival_port]
        if port_number > hardware.port_counts[node]:
            return NONE
        return hardware.first_port[node] + port_number if port_number else hardware.end_port_of[arrival_port]

    def _resolve_switch_port(self, arrival_port: int, port_number: int) -> int:
        """Like `_resolve_port`, for attributes whose port number a CA ignores."""
        return (
            arrival_port
            if self._hardware.roles[arrival_port] == PortRole.CA
            else self._resolve_port(arrival_port, port_number)
        )

    def _has_capability(self, port: int, capability: Capability) -> bool:
        mask = PortInfo.capability_mask.get(self._hardware.get_port_info(self._hardware.end_port_of[port]))
        return bool(mask & capability._value_)  # IntFlag.__and__ takes a microsecond

    def _pack_port_guid(self, port: int) -> bytes:
        return int(self._fabric.port_guid[port]).to_bytes(8)
