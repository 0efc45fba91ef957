"""GUIDInfoRecord: the alias GUIDs that an HCA registers for its virtual functions."""

from collections.abc import Callable, Iterator
from itertools import count
from struct import Struct

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sa import error_codes
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.records.topology_records import build_rows_with_lids, repeat_with_indexes
from ibweave.sa.request import SaError, SaRequest
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.sa import GuidInfoRecord, SaStatus, get_component_names
from ibweave.wire.smp import GUIDS_PER_BLOCK, PortInfo

_FIRST_GUID_COMPONENT = 4
_OPENFABRICS_OUI = 0x001405
_BLOCK = Struct(f">{GUIDS_PER_BLOCK}Q")


class AliasGuidTable:
    def __init__(self, on_change: Callable[[], None], on_removal: Callable[[int, int], None]) -> None:
        """`on_removal` is called with the port and the removed GUID."""
        self.port_by_guid: dict[int, int] = {}
        self.slots_by_port: dict[int, dict[int, int]] = {}  # alias GUIDs by port and GUID table index
        self._changed_blocks: set[tuple[int, int]] = set()  # (port, GUIDInfo block number)
        self._on_change = on_change
        self._on_removal = on_removal

    def handle_set(self, subnet_index: SubnetIndex, request: SaRequest) -> bytes:
        """Set the requested slots. GUID 0 requests an SM-assigned GUID; in the response, 0 marks a rejected one."""
        port, block, slots = self._parse_target(subnet_index, request)
        requested_guids = _BLOCK.unpack(request.record[GuidInfoRecord.guids.span])
        rejected_indexes = []
        for slot in slots:
            guid = (
                requested_guids[slot % GUIDS_PER_BLOCK]
                or self.slots_by_port.get(port, {}).get(slot)
                or _generate_alias_guid(subnet_index, port, slot)
            )
            if not self.assign_guid(subnet_index, port, slot, guid):
                rejected_indexes.append(slot % GUIDS_PER_BLOCK)
        guids = self.get_block_guids(subnet_index, port, block)
        for guid_index in rejected_indexes:
            guids[guid_index] = 0
        return request.record[: GuidInfoRecord.guids.span.start] + _BLOCK.pack(*guids)

    def handle_delete(self, subnet_index: SubnetIndex, request: SaRequest) -> bytes:
        port, block, slots = self._parse_target(subnet_index, request)
        for slot in slots:
            self._remove_alias(port, slot)
        guids = self.get_block_guids(subnet_index, port, block)
        return request.record[: GuidInfoRecord.guids.span.start] + _BLOCK.pack(*guids)

    def build_rows(self, subnet_index: SubnetIndex, _request: SaRequest, end_ports: Ints) -> Rows:
        fabric = subnet_index.fabric
        block_counts = -(-PortInfo.guid_cap.get_column(fabric.port_info[end_ports]) // GUIDS_PER_BLOCK)
        ports, blocks = repeat_with_indexes(end_ports, block_counts)
        rows = build_rows_with_lids(GuidInfoRecord, fabric, ports, block=blocks)
        GuidInfoRecord.guids.parts[0].set_column(rows, np.where(blocks == 0, fabric.port_guid[ports], 0))
        for row in np.flatnonzero(np.isin(ports, list(self.slots_by_port))):
            guids = _BLOCK.pack(*self.get_block_guids(subnet_index, int(ports[row]), int(blocks[row])))
            rows[row, GuidInfoRecord.guids.span] = np.frombuffer(guids, np.uint8)
        return rows

    def get_block_guids(self, subnet_index: SubnetIndex, port: int, block: int) -> list[int]:
        guids = self.slots_by_port.get(port, {}) | {0: int(subnet_index.fabric.port_guid[port])}
        return [guids.get(slot, 0) for slot in _get_block_slots(block)]

    def assign_guid(self, subnet_index: SubnetIndex, port: int, slot: int, guid: int) -> bool:
        """Return False if `guid` is in use elsewhere or `slot` is outside the port's GUIDCap."""
        if self.slots_by_port.get(port, {}).get(slot) == guid:
            return True
        if subnet_index.find_port_by_guid(guid) != NONE or not 0 < slot < _get_guid_cap(subnet_index, port):
            return False
        self._remove_alias(port, slot)
        self.port_by_guid[guid] = port
        self.slots_by_port.setdefault(port, {})[slot] = guid
        self._mark_changed(port, slot)
        return True

    def remove_ports(self, ports: Ints) -> None:
        for port in self.slots_by_port.keys() & ports.tolist():
            for slot in list(self.slots_by_port[port]):
                self._remove_alias(port, slot)

    def remove_conflicting_aliases(self, subnet_index: SubnetIndex, ports: Ints) -> None:
        """Remove aliases that equal the port GUID of one of the added `ports`: a port GUID takes precedence."""
        for guid in self.port_by_guid.keys() & subnet_index.fabric.port_guid[ports].tolist():
            port = self.port_by_guid[guid]
            self._remove_alias(port, next(slot for slot, alias in self.slots_by_port[port].items() if alias == guid))

    def take_changes(self, subnet_index: SubnetIndex) -> dict[tuple[int, int], bytes]:
        changed_blocks = self._changed_blocks
        self._changed_blocks = set()
        return {
            (port, block): _BLOCK.pack(*self.get_block_guids(subnet_index, port, block))
            for port, block in sorted(changed_blocks)
            if subnet_index.has_end_port(port)
        }

    def _parse_target(self, subnet_index: SubnetIndex, request: SaRequest) -> tuple[int, int, list[int]]:
        if not {"lid", "block"} <= get_component_names(GuidInfoRecord, request.mask):
            raise SaError(SaStatus.INSUFFICIENT_COMPONENTS)
        record = GuidInfoRecord(request.record)
        port = subnet_index.end_ports.by_lid[record.lid]
        if (
            port == NONE
            or not subnet_index.shares_pkey_with(request.requester, port)
            or _get_block_slots(record.block)[0] >= _get_guid_cap(subnet_index, port)
        ):
            raise SaError(SaStatus.NO_RECORDS)
        if port != request.requester and not subnet_index.is_secret_sa_key(request.sa_key):
            cause = f"attempted to modify the alias GUIDs of {subnet_index.fabric.format_port(port)}"
            raise SaError(SaStatus.DENIED, error_codes.NOT_PERMITTED, cause)
        guid_mask = request.mask >> _FIRST_GUID_COMPONENT
        slots = [slot for slot in _get_block_slots(record.block) if guid_mask >> slot % GUIDS_PER_BLOCK & 1]
        if 0 in slots:  # slot 0 holds the read-only port GUID
            raise SaError(SaStatus.INVALID_REQUEST)
        return port, record.block, slots

    def _remove_alias(self, port: int, slot: int) -> None:
        if guid := self.slots_by_port.get(port, {}).pop(slot, 0):
            del self.port_by_guid[guid]
            self._on_removal(port, guid)
            self._mark_changed(port, slot)

    def _mark_changed(self, port: int, slot: int) -> None:
        self._changed_blocks.add((port, slot // GUIDS_PER_BLOCK))
        self._on_change()


def _get_block_slots(block: int) -> range:
    return range(block * GUIDS_PER_BLOCK, (block + 1) * GUIDS_PER_BLOCK)


def _get_guid_cap(subnet_index: SubnetIndex, port: int) -> int:
    return PortInfo.guid_cap.get(subnet_index.fabric.port_info[port].data)


def _generate_alias_guid(subnet_index: SubnetIndex, port: int, slot: int) -> int:
    """Derive an unused GUID from the LID and `slot`, so that every SM assigns a virtual function the same one."""
    first_guid = (
        _OPENFABRICS_OUI << 40
        | subnet_index.options.sm_assigned_guid << 32
        | int(subnet_index.fabric.lid[port]) << 8
        | slot
    )
    candidates: Iterator[int] = count(first_guid, 1 << 24)
    return next(guid for guid in candidates if subnet_index.find_port_by_guid(guid) == NONE)
