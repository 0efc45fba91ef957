"""The SA records that describe the topology. Each type has a function that builds all rows for given end ports."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.fabric.per_port import PerPort
from ibweave.sa.component_mask import match_component_mask, stack_records
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.request import RecordChunks, SaError, SaRequest
from ibweave.util.arrays import Ints, Rows, concatenate_ranges
from ibweave.wire import sa
from ibweave.wire.layout import Field, Layout
from ibweave.wire.rates import SPEED_CODES
from ibweave.wire.sa import SaAttribute, SaStatus, build_component_mask, get_component_names
from ibweave.wire.smp import (
    DATA_SIZE,
    LIDS_PER_BLOCK,
    MLIDS_PER_BLOCK,
    PKEYS_PER_BLOCK,
    PORTS_PER_POSITION,
    NodeInfo,
    PortInfo,
    SMInfo,
    SwitchInfo,
)

ROWS_PER_CHUNK = 8192
_VLARB_BLOCKS = 4
_SL_TO_VL_SIZE = 8
_PORT_GUID = NodeInfo.port_guid.add_byte_offset(4)  # in a NodeRecord
_NODE_GUID = NodeInfo.node_guid.add_byte_offset(4)
_CAPABILITY_MASK = PortInfo.capability_mask.add_byte_offset(4)  # in a PortInfoRecord
_CAPABILITIES = build_component_mask(sa.PortInfoRecord, _CAPABILITY_MASK, PortInfo.capability_mask2.add_byte_offset(4))


def repeat_with_indexes(ports: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Repeat each of `ports` by its entry in `counts`. Also return each repetition's index, from 0."""
    return np.repeat(ports, counts), concatenate_ranges(np.zeros_like(counts), counts)


def _get_port_counts(fabric: Fabric, ports: Ints) -> Ints:
    """Return 1 for a CA port; for a switch port, the switch's port count including port 0."""
    port_counts = NodeInfo.port_count.get_column(fabric.node_info[fabric.port_node[ports]])
    return np.where(fabric.is_switch_port(ports), port_counts + 1, 1)


def _expand_switch_ports(fabric: Fabric, end_ports: Ints) -> Ints:
    return concatenate_ranges(end_ports, _get_port_counts(fabric, end_ports))


def build_rows_with_lids(layout: type[Layout], fabric: Fabric, ports: Ints, **values: Ints) -> Rows:
    return layout.pack_rows(len(ports), lid=fabric.lid[fabric.end_port_of[ports]], **values)


def _get_table_blocks(tables: PerPort[bytes], ports: Ints, block_indexes: Ints, block_size: int) -> Rows:
    """Return block `block_indexes[i]` of the table of each `ports[i]`. Unwritten blocks read as zeros."""
    rows = np.zeros((len(ports), block_size), np.uint8)
    for table_id in np.unique(tables.ids[ports]):
        blocks = np.frombuffer(tables.values[table_id], np.uint8).reshape(-1, block_size)
        is_selected = (tables.ids[ports] == table_id) & (block_indexes < len(blocks))
        rows[is_selected] = blocks[block_indexes[is_selected]]
    return rows


def _build_node_rows(subnet_index: SubnetIndex, _request: SaRequest, end_ports: Ints) -> Rows:
    fabric = subnet_index.fabric
    rows = build_rows_with_lids(sa.NodeRecord, fabric, end_ports)
    attribute_rows = rows[:, sa.NodeRecord.node_info.span]
    attribute_rows[:] = fabric.node_info[fabric.port_node[end_ports]]
    NodeInfo.port_guid.set_column(attribute_rows, fabric.port_guid[end_ports])
    NodeInfo.local_port.set_column(attribute_rows, fabric.port_number[end_ports])
    descriptions = fabric.description[fabric.port_node[end_ports]]
    is_before_nul = np.logical_and.accumulate(descriptions != 0, axis=1)
    rows[:, sa.NodeRecord.description.span] = np.where(is_before_nul, descriptions, 0)
    return rows


def _build_port_info_rows(subnet_index: SubnetIndex, request: SaRequest, end_ports: Ints) -> Rows:
    fabric = subnet_index.fabric
    ports = _expand_switch_ports(fabric, end_ports)
    rows = build_rows_with_lids(sa.PortInfoRecord, fabric, ports, port_number=fabric.port_number[ports])
    attribute_rows = fabric.port_info[ports]
    if not subnet_index.is_secret_sa_key(request.sa_key):
        PortInfo.m_key.set_column(attribute_rows, 0)  # before matching, or a query could be used to guess the M_Key
    has_options = "options" in get_component_names(sa.PortInfoRecord, request.mask)
    options = sa.PortInfoRecord.options.get(request.record) if has_options else 0
    if not options & sa.EXTENDED_SPEEDS_OPTION:  # report extended speeds as QDR to clients that do not support them
        qdr = np.where(fabric.get_speed_codes(ports) > SPEED_CODES["QDR"], SPEED_CODES["QDR"], 0)
        for field in (PortInfo.speed_supported, PortInfo.speed_enabled):
            field.set_column(attribute_rows, field.get_column(attribute_rows) | qdr)
        active_speeds = PortInfo.speed_active.get_column(attribute_rows)
        PortInfo.speed_active.set_column(attribute_rows, np.where(qdr, qdr, active_speeds))
    sa.PortInfoRecord.options.set_column(rows, options)
    rows[:, sa.PortInfoRecord.port_info.span] = attribute_rows
    return rows


def _build_switch_info_rows(subnet_index: SubnetIndex, _request: SaRequest, end_ports: Ints) -> Rows:
    fabric = subnet_index.fabric
    rows = build_rows_with_lids(sa.SwitchInfoRecord, fabric, end_ports)
    rows[:, sa.SwitchInfoRecord.switch_info.span] = fabric.switch_info[fabric.port_node[end_ports]]
    return rows


def _build_sm_info_rows(subnet_index: SubnetIndex, _request: SaRequest, end_ports: Ints) -> Rows:
    sm_infos = subnet_index.snapshot.sm_infos
    ports = end_ports[np.isin(end_ports, list(sm_infos))]
    rows = build_rows_with_lids(sa.SMInfoRecord, subnet_index.fabric, ports)
    records = (sm_infos[port].replace(sm_key=0)[: SMInfo.size] for port in ports.tolist())
    rows[:, sa.SMInfoRecord.sm_info.span] = stack_records(SMInfo, records)
    return rows


def _build_link_rows(subnet_index: SubnetIndex, request: SaRequest, end_ports: Ints) -> Rows:
    fabric = subnet_index.fabric
    ports = _expand_switch_ports(fabric, end_ports)
    ports = ports[fabric.peer[ports] != NONE]
    remote_end_ports = fabric.end_port_of[fabric.peer[ports]]
    ports = ports[np.isin(remote_end_ports, subnet_index.filter_by_shared_pkey(request.requester, remote_end_ports))]
    remote_ports = fabric.peer[ports]
    return build_rows_with_lids(
        sa.LinkRecord,
        fabric,
        ports,
        port_number=fabric.port_number[ports],
        remote_port_number=fabric.port_number[remote_ports],
        remote_lid=fabric.lid[fabric.end_port_of[remote_ports]],
    )


def _build_lft_rows(subnet_index: SubnetIndex, _request: SaRequest, end_ports: Ints) -> Rows:
    fabric = subnet_index.fabric
    routes = subnet_index.snapshot.routes
    if routes is None:
        return sa.LftRecord.pack_rows(0)
    block_count = routes.top_lid // LIDS_PER_BLOCK + 1
    ports, blocks = repeat_with_indexes(end_ports, np.full(len(end_ports), block_count))
    rows = build_rows_with_lids(sa.LftRecord, fabric, ports, block=blocks)
    tables = routes.lfts[: block_count * LIDS_PER_BLOCK, fabric.switch_index[fabric.port_node[end_ports]]]
    rows[:, sa.LftRecord.table.span] = tables.T.reshape(-1, DATA_SIZE)
    return rows


def _build_mft_rows(subnet_index: SubnetIndex, _request: SaRequest, end_ports: Ints) -> Rows:
    fabric = subnet_index.fabric
    masks = subnet_index.snapshot.mft_masks
    block_count = len(masks) // MLIDS_PER_BLOCK
    position_counts = -(-_get_port_counts(fabric, end_ports) // PORTS_PER_POSITION)
    if block_count == 0:
        position_counts[:] = 0
    ports, positions = repeat_with_indexes(end_ports, position_counts)
    row_indexes, blocks = repeat_with_indexes(np.arange(len(ports)), np.full(len(ports), block_count))
    rows = build_rows_with_lids(sa.MftRecord, fabric, ports[row_indexes], position=positions[row_indexes], block=blocks)
    tables = masks[:, fabric.switch_index[fabric.port_node[ports]], positions].T.astype(">u2", order="C")
    rows[:, sa.MftRecord.table.span] = tables.view(np.uint8).reshape(-1, DATA_SIZE)
    return rows


def _build_pkey_table_rows(subnet_index: SubnetIndex, request: SaRequest, end_ports: Ints) -> Rows:
    if not request.sa_key:
        raise SaError(SaStatus.INVALID_REQUEST)
    fabric = subnet_index.fabric
    pkeys = subnet_index.snapshot.pkeys
    ports = _expand_switch_ports(fabric, end_ports)
    nodes = fabric.port_node[ports]
    enforcement_caps = SwitchInfo.partition_enforcement_cap.get_column(fabric.switch_info[nodes])
    capacities = np.where(
        fabric.end_port_of[ports] == ports,
        NodeInfo.partition_cap.get_column(fabric.node_info[nodes]),
        np.where(pkeys.ids[ports] > 0, enforcement_caps, 0),
    )
    tables = PerPort(fabric.port_count, b"")
    for table, table_ports in pkeys.group_by_value(ports):
        tables[table_ports] = np.array(table + (0,) * (-len(table) % PKEYS_PER_BLOCK), ">u2").tobytes()
    ports, blocks = repeat_with_indexes(ports, -(-capacities // PKEYS_PER_BLOCK))
    rows = build_rows_with_lids(sa.PKeyTableRecord, fabric, ports, block=blocks, port_number=fabric.port_number[ports])
    rows[:, sa.PKeyTableRecord.table.span] = _get_table_blocks(tables, ports, blocks, DATA_SIZE)
    return rows


def _build_sl2vl_rows(subnet_index: SubnetIndex, _request: SaRequest, end_ports: Ints) -> Rows:
    fabric = subnet_index.fabric
    tables = subnet_index.snapshot.sl_to_vl
    ports = _expand_switch_ports(fabric, end_ports)
    ports, input_ports = repeat_with_indexes(ports, _get_port_counts(fabric, ports))
    output_ports = np.where(fabric.is_switch_port(ports), fabric.port_number[ports], 0)
    is_per_input = np.array([len(table) > _SL_TO_VL_SIZE for table in tables.values])[tables.ids[ports]]
    rows = build_rows_with_lids(sa.SlToVlRecord, fabric, ports, input_port=input_ports, output_port=output_ports)
    block_indexes = np.where(is_per_input, input_ports, 0)
    rows[:, sa.SlToVlRecord.table.span] = _get_table_blocks(tables, ports, block_indexes, _SL_TO_VL_SIZE)
    return rows


def _build_vlarb_rows(subnet_index: SubnetIndex, _request: SaRequest, end_ports: Ints) -> Rows:
    fabric = subnet_index.fabric
    ports = _expand_switch_ports(fabric, end_ports)
    ports, blocks = repeat_with_indexes(ports, np.full(len(ports), _VLARB_BLOCKS))
    rows = build_rows_with_lids(
        sa.VlArbitrationRecord, fabric, ports, port_number=fabric.port_number[ports], block=blocks + 1
    )
    tables = subnet_index.snapshot.vl_arbitration
    rows[:, sa.VlArbitrationRecord.table.span] = _get_table_blocks(tables, ports, blocks, DATA_SIZE)
    return rows


class RecordType(NamedTuple):
    layout: type[Layout]
    build_rows: Callable[[SubnetIndex, SaRequest, Ints], Rows]
    rows_per_switch: int = 1  # an estimate, used to size the chunks of a response
    only_switches: bool = False
    switch_only_components: tuple[Field, ...] = ()  # ignored for CAs, where the LID identifies the port

    def search_records(self, subnet_index: SubnetIndex, request: SaRequest) -> RecordChunks:
        fabric = subnet_index.fabric
        layout = self.layout
        requested, end_ports = self._select_candidates(subnet_index, request)
        end_ports = subnet_index.filter_by_shared_pkey(request.requester, end_ports)
        is_switch = fabric.is_switch_port(end_ports)
        subset_mask = (
            _CAPABILITIES if layout is sa.PortInfoRecord and request.modifier & sa.MATCH_CAPABILITY_BITS else 0
        )
        for ports, mask, chunk_size in (
            (end_ports[is_switch], request.mask, ROWS_PER_CHUNK // self.rows_per_switch),
            (end_ports[~is_switch & (not self.only_switches)], self._get_ca_mask(request.mask), ROWS_PER_CHUNK // 4),
        ):
            for start in range(0, len(ports), chunk_size):
                rows = self.build_rows(subnet_index, request, ports[start : start + chunk_size])
                yield rows[match_component_mask(rows, layout, requested, mask, subset_mask)].tobytes()

    def _get_ca_mask(self, mask: int) -> int:
        return mask & ~build_component_mask(self.layout, *self.switch_only_components)

    def _select_candidates(self, subnet_index: SubnetIndex, request: SaRequest) -> tuple[bytes, Ints]:
        """Return the requested record with its LIDs replaced by base LIDs, and the end ports that can match it."""
        requested = self.layout(request.record)
        end_ports = subnet_index.end_ports.ports
        fabric = subnet_index.fabric
        components = get_component_names(self.layout, request.mask)
        for name in components & {"lid", "remote_lid"}:
            if (port := subnet_index.end_ports.by_lid[getattr(requested, name)]) != NONE:
                requested = self.layout(requested.replace(**{name: int(fabric.lid[port])}))
        if request.mask & 1:  # component 0 of every record is the LID
            port = subnet_index.end_ports.by_lid[requested.fields["lid"].get(requested.data)]
            end_ports = np.array([port] if port != NONE else [], np.int64)
        elif "port_guid" in components:
            end_ports = end_ports[fabric.port_guid[end_ports] == _PORT_GUID.get(requested.data)]
        elif "node_guid" in components:
            end_ports = end_ports[fabric.node_guid[fabric.port_node[end_ports]] == _NODE_GUID.get(requested.data)]
        elif "capability_mask" in components:  # SRP initiators send this query from all hosts simultaneously
            bits = _CAPABILITY_MASK.get(requested.data)
            end_ports = end_ports[PortInfo.capability_mask.get_column(fabric.port_info[end_ports]) & bits == bits]
        return requested.data, end_ports


RECORD_TYPES = {
    SaAttribute.NODE: RecordType(sa.NodeRecord, _build_node_rows),
    SaAttribute.PORT_INFO: RecordType(sa.PortInfoRecord, _build_port_info_rows, 64),
    SaAttribute.SWITCH_INFO: RecordType(sa.SwitchInfoRecord, _build_switch_info_rows, only_switches=True),
    SaAttribute.SM_INFO: RecordType(sa.SMInfoRecord, _build_sm_info_rows),
    SaAttribute.LINK: RecordType(sa.LinkRecord, _build_link_rows, 64),
    SaAttribute.LINEAR_FORWARDING: RecordType(sa.LftRecord, _build_lft_rows, 512, only_switches=True),
    SaAttribute.MULTICAST_FORWARDING: RecordType(sa.MftRecord, _build_mft_rows, 128, only_switches=True),
    SaAttribute.PKEY_TABLE: RecordType(
        sa.PKeyTableRecord, _build_pkey_table_rows, 64, switch_only_components=(sa.PKeyTableRecord.port_number,)
    ),
    SaAttribute.SL_TO_VL: RecordType(
        sa.SlToVlRecord,
        _build_sl2vl_rows,
        2048,
        switch_only_components=(sa.SlToVlRecord.input_port, sa.SlToVlRecord.output_port),
    ),
    SaAttribute.VL_ARBITRATION: RecordType(
        sa.VlArbitrationRecord, _build_vlarb_rows, 256, switch_only_components=(sa.VlArbitrationRecord.port_number,)
    ),
}
