"""Asks the running SA for the SL of every path, which no device table holds."""

import asyncio
from contextlib import closing, suppress
from itertools import islice, permutations

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sim.checks import PathSlFunction, get_reachable_ports
from ibweave.sim.simulator import Simulator
from ibweave.transport.port import Registration
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import GSI_Q_KEY, MadClass, Method
from ibweave.wire.sa import (
    CLASS_VERSION,
    SA_HEADER_SIZE,
    PathRecord,
    SaAttribute,
    SaMad,
    SaStatus,
    build_component_mask,
)
from ibweave.wire.smp import PortInfo
from ibweave.wire.umad import HEADER_SIZE, Header

MAX_END_PORTS = 512  # each ordered pair costs one query
MAX_QUERIES_IN_FLIGHT = 32
TIMEOUT_MS = 1000
RETRIES = 3


async def query_path_sls(sim: Simulator) -> PathSlFunction:
    """Query from the SM's port. A pair without a PathRecord has the SL NONE.

    Raises OperatorError if the SA does not respond, or the subnet is too large.
    """
    fabric = sim.fabric
    end_ports = fabric.get_end_ports()
    end_ports = end_ports[get_reachable_ports(sim)[end_ports] & (fabric.lid[end_ports] > 0)]
    if len(end_ports) > MAX_END_PORTS:
        raise OperatorError(f"The subnet has more than {MAX_END_PORTS} end ports", "Use a smaller one")
    lids = fabric.lid[end_ports].tolist()
    sm_lid = PortInfo(fabric.port_info[fabric.origin]).sm_lid
    if sm_lid not in lids:
        raise OperatorError("The subnet has no SM", "Start one")

    sls = np.full((len(lids) + 1,) * 2, NONE)  # the last row and column are for the other ports
    with closing(sim.attach(int(end_ports[lids.index(sm_lid)]))) as port:
        channel = port.open(Registration(MadClass.ADMINISTRATION, CLASS_VERSION))
        responses = asyncio.Queue[bytes]()
        channel.watch(lambda: responses.put_nowait(channel.receive() or b""))
        agent = channel.get_agent_id(MadClass.ADMINISTRATION)
        header = Header(agent, timeout_ms=TIMEOUT_MS, retries=RETRIES, qpn=1, q_key=GSI_Q_KEY, lid=sm_lid).pack()
        pairs = permutations(range(len(lids)), 2)
        while batch := list(islice(pairs, MAX_QUERIES_IN_FLIGHT)):
            for source, destination in batch:
                channel.send(header + _build_query(source << 16 | destination, lids[source], lids[destination]))
            for _ in batch:
                mad = await _receive_response(responses)
                if not mad.status:
                    sls[divmod(mad.tid & 0xFFFFFFFF, 1 << 16)] = PathRecord.sl.get(mad.data[SA_HEADER_SIZE:])

    index_by_port = np.full(fabric.port_count, len(lids))
    index_by_port[end_ports] = np.arange(len(lids))
    return lambda sources, destinations: sls[index_by_port[sources], index_by_port[destinations]]


def _build_query(tid: int, slid: int, dlid: int) -> bytes:
    header = SaMad.pack(
        base_version=1,
        mad_class=MadClass.ADMINISTRATION,
        class_version=CLASS_VERSION,
        method=Method.GET,
        tid=tid,
        attribute=SaAttribute.PATH,
        components=build_component_mask(PathRecord, PathRecord.slid, PathRecord.dlid, PathRecord.path_count),
    )
    return header[:SA_HEADER_SIZE] + PathRecord.pack(slid=slid, dlid=dlid, path_count=1)


async def _receive_response(responses: asyncio.Queue[bytes]) -> SaMad:
    with suppress(TimeoutError):  # a port that is powered off reports no timeout
        packet = await asyncio.wait_for(responses.get(), (RETRIES + 2) * TIMEOUT_MS / 1000)
        mad = SaMad(packet[HEADER_SIZE:].ljust(SaMad.size, b"\0"))
        if not Header.from_packet(packet).status and mad.status in (0, SaStatus.NO_RECORDS):
            return mad
    raise OperatorError("The SA does not answer PathRecord queries", "Start an SM")
