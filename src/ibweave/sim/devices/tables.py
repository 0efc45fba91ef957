"""The device tables that an SM writes.

LFTs and MFTs contain random data at power-on, as real memory may, which exposes an SM that relies on an entry it
never wrote. Per-port tables are immutable and initially shared, which keeps memory low for 200,000 ports.
"""

import struct
from functools import lru_cache
from random import Random

from ibweave.fabric.model import Fabric
from ibweave.sim.devices.adaptive_routing import AdaptiveRouting
from ibweave.wire.mad import FIRST_MULTICAST_LID
from ibweave.wire.smp import (
    DATA_SIZE,
    DEFAULT_PKEY,
    FULL_MEMBER,
    LIDS_PER_BLOCK,
    MLIDS_PER_BLOCK,
    NO_ROUTE,
    PORTS_PER_POSITION,
)

SL2VL_TABLE_SIZE = 8
EMPTY_BLOCK = bytes(DATA_SIZE)

_DEFAULT_PKEYS = (DEFAULT_PKEY | FULL_MEMBER).to_bytes(2).ljust(DATA_SIZE, b"\0")
_DEFAULT_SL2VL_TABLE = bytes.fromhex("0123456701234567")


class ForwardingTables:
    """The LFT and MFT of one switch."""

    __slots__ = ("_initial_block", "lft", "mft")

    def __init__(self, port_count: int, rng: Random | None) -> None:
        self._initial_block = bytes([NO_ROUTE]) * LIDS_PER_BLOCK
        self.mft: dict[tuple[int, int], bytes] = {}  # by block and position
        if rng:
            self._initial_block = bytes(1 + byte % port_count for byte in rng.randbytes(LIDS_PER_BLOCK))
            ports = (1 << min(port_count + 1, PORTS_PER_POSITION)) - 2
            stale = int.from_bytes(ports.to_bytes(2) * MLIDS_PER_BLOCK) & rng.getrandbits(8 * DATA_SIZE)
            self.mft[0, 0] = stale.to_bytes(DATA_SIZE)
        self.lft = bytearray(self._initial_block)  # always extends to at least LinearFDBTop

    def extend_lft(self, lid: int) -> None:
        self.lft += self._initial_block * (lid // LIDS_PER_BLOCK + 1 - len(self.lft) // LIDS_PER_BLOCK)

    def get_multicast_ports(self, mlid: int, port_count: int) -> list[int]:
        """Return the port numbers in the MFT entry of `mlid`."""
        block, entry = divmod(mlid - FIRST_MULTICAST_LID, MLIDS_PER_BLOCK)
        mask = 0
        for position in range(port_count // PORTS_PER_POSITION + 1):
            masks = self.mft.get((block, position), EMPTY_BLOCK)
            mask |= int.from_bytes(masks[2 * entry : 2 * entry + 2]) << PORTS_PER_POSITION * position
        return [number for number in range(min(mask.bit_length(), port_count + 1)) if mask >> number & 1]


class DeviceTables:
    def __init__(self, fabric: Fabric, rng: Random | None) -> None:
        """Without `rng`, LFTs and MFTs are empty at power-on."""
        self._fabric = fabric
        self._rng = rng
        self.forwarding: dict[int, ForwardingTables] = {}  # by node
        self.adaptive_routing: dict[int, AdaptiveRouting] = {}  # by node, for the switches that support it
        self.written_mft_blocks: set[int] = set()  # written by an SM, on any switch
        self.pkeys = [_DEFAULT_PKEYS] * fabric.port_count  # blocks past the end are empty
        self.sl2vl_tables = [
            _DEFAULT_SL2VL_TABLE
        ] * fabric.port_count  # by output port: one table, or one per input port
        self.vlarb_tables: dict[int, dict[int, bytes]] = {}  # by port and block
        self.guids: dict[int, dict[int, bytes]] = {}
        self.congestion: dict[int, dict[tuple[int, int], bytes]] = {}  # by end port, then attribute and modifier

    def reset_node(self, node: int, ports: range) -> None:
        if self._fabric.switch_index[node] >= 0:
            self.forwarding[node] = ForwardingTables(len(ports) - 1, self._rng)
        if node in self.adaptive_routing:
            self.adaptive_routing[node].reset()
        for port in ports:
            self.pkeys[port] = _DEFAULT_PKEYS
            self.sl2vl_tables[port] = _DEFAULT_SL2VL_TABLE
            self.vlarb_tables.pop(port, None)
            self.guids.pop(port, None)
            self.congestion.pop(port, None)

    def get_pkey_table(self, port: int) -> tuple[int, ...]:
        """Return the port's PKeys by index, up to the last nonzero entry."""
        return _unpack_pkeys(self.pkeys[port])

    def get_sl2vl_table(self, in_port_number: int, out_port: int) -> bytes:
        tables = self.sl2vl_tables[out_port]
        return (
            tables
            if len(tables) == SL2VL_TABLE_SIZE
            else tables[in_port_number * SL2VL_TABLE_SIZE : (in_port_number + 1) * SL2VL_TABLE_SIZE]
        )

    def get_vl(self, in_port_number: int, out_port: int, sl: int) -> int:
        return self.get_sl2vl_table(in_port_number, out_port)[sl // 2] >> (0 if sl % 2 else 4) & 0xF


@lru_cache(maxsize=4096)
def _unpack_pkeys(table: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f">{(len(table.rstrip(bytes(1))) + 1) // 2}H", table)
