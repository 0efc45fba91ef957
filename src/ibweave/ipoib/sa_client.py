"""An SA client that builds its queries like the Linux kernel's."""

import asyncio
from functools import cached_property, lru_cache
from itertools import count
from typing import NamedTuple

from ibweave.transport.port import Port, Registration
from ibweave.wire.layout import Layout
from ibweave.wire.mad import GSI_Q_KEY, RESPONSE_BIT, MadClass, Method
from ibweave.wire.sa import (
    CLASS_VERSION,
    RMPP_DATA,
    RMPP_VERSION,
    SA_HEADER_SIZE,
    JoinState,
    MCMemberRecord,
    PathRecord,
    SaAttribute,
    SaMad,
    build_component_mask,
)
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER
from ibweave.wire.umad import HEADER_SIZE, STATUS, Header

TIMEOUT_MS = 500
RETRIES = 5
QUERY_TIMEOUT_S = TIMEOUT_MS * (RETRIES + 1) / 1000
_PARAMETERS_START = MCMemberRecord.q_key.span.start  # after the two GIDs
_INHERITED_FIELDS = (  # the fields that IPoIB groups inherit from the broadcast group
    "q_key", "mtu_selector", "mtu", "traffic_class", "rate_selector", "rate", "sl", "flow_label", "hop_limit"
)  # fmt: skip


class SaQuery(NamedTuple):
    method: int
    attribute: int
    mask: int = 0
    record: bytes = b""
    modifier: int = 0
    sa_key: int = 0

    @classmethod
    def from_fields(cls, method: Method, attribute: SaAttribute, layout: type[Layout], /, **values: int) -> SaQuery:
        """Return a query whose ComponentMask selects exactly the fields in `values`."""
        return cls(
            method,
            attribute,
            build_component_mask(layout, *map(layout.fields.__getitem__, values)),
            layout.pack(**values),
        )

    def build_mad(self, tid: int) -> bytes:
        mad = bytearray(_build_mad_template(self.method, self.attribute, self.mask, self.modifier, self.sa_key))
        mad[SaMad.tid.span] = tid.to_bytes(8)
        mad[SA_HEADER_SIZE : SA_HEADER_SIZE + len(self.record)] = self.record
        return bytes(mad)


@lru_cache(maxsize=64)
def _build_mad_template(method: int, attribute: int, mask: int, modifier: int, sa_key: int) -> bytes:
    is_rmpp = method == Method.GET_MULTI
    return SaMad.pack(
        base_version=1,
        mad_class=MadClass.ADMINISTRATION,
        class_version=CLASS_VERSION,
        method=method,
        attribute=attribute,
        modifier=modifier,
        rmpp_version=RMPP_VERSION if is_rmpp else 0,
        rmpp_type=RMPP_DATA if is_rmpp else 0,
        rmpp_active=is_rmpp,
        sa_key=sa_key,
        components=mask,
    )


class SaResponse(NamedTuple):
    status: int
    records: list[bytes]

    @classmethod
    def from_mad(cls, mad: bytes) -> SaResponse:
        status = SaMad.status.get(mad)
        size = 8 * SaMad.record_words.get(mad)
        if status or not size:
            return cls(status, [])
        end = len(mad) - size + 1 if SaMad.rmpp_active.get(mad) else SA_HEADER_SIZE + 1
        return cls(0, [mad[start : start + size] for start in range(SA_HEADER_SIZE, end, size)])


def build_path_query(sgid: int, dgid: int, pkey: int = FULL_MEMBER | DEFAULT_PKEY) -> SaQuery:
    return SaQuery.from_fields(
        Method.GET, SaAttribute.PATH, PathRecord, sgid=sgid, dgid=dgid, traffic_class=0, path_count=1, pkey=pkey
    )


def build_join_query(
    mgid: int, port_gid: int, pkey: int, state: int = JoinState.FULL, template: MCMemberRecord | None = None
) -> SaQuery:
    """With `template`, the join can create the group, using that group's parameters."""
    query = _build_join_template(pkey, state, template.data[_PARAMETERS_START:] if template else b"")
    return query._replace(record=mgid.to_bytes(16) + port_gid.to_bytes(16) + query.record[_PARAMETERS_START:])


@lru_cache(maxsize=64)
def _build_join_template(pkey: int, state: int, parameters: bytes) -> SaQuery:
    inherited = (
        {name: MCMemberRecord.fields[name].get(bytes(_PARAMETERS_START) + parameters) for name in _INHERITED_FIELDS}
        if parameters
        else {}
    )
    return SaQuery.from_fields(
        Method.SET, SaAttribute.MEMBER, MCMemberRecord, mgid=0, port_gid=0, pkey=pkey, join_state=state, **inherited
    )


def build_leave_query(mgid: int, port_gid: int, state: int = JoinState.FULL) -> SaQuery:
    return SaQuery.from_fields(
        Method.DELETE, SaAttribute.MEMBER, MCMemberRecord, mgid=mgid, port_gid=port_gid, join_state=state
    )


@lru_cache(maxsize=64)
def _build_umad_header(agent: int, sm_lid: int, sl: int, pkey_index: int) -> bytes:
    return Header(
        agent, timeout_ms=TIMEOUT_MS, retries=RETRIES, qpn=1, q_key=GSI_Q_KEY, lid=sm_lid, sl=sl, pkey_index=pkey_index
    ).pack()


class SaClient:
    """Create it inside the running loop. Update `sm_lid`, `sm_sl` and `pkey_index` when the port's settings change."""

    def __init__(self, port: Port, sm_lid: int) -> None:
        self.sm_lid = sm_lid
        self.sm_sl = 0
        self.pkey_index = 0  # of the default partition
        self._loop = asyncio.get_running_loop()
        self._tids = count(1)
        self._pending: dict[int, tuple[float, asyncio.Future[SaResponse]]] = {}  # by TID, in deadline order
        self._timer: asyncio.TimerHandle | None = None
        self._channel = port.open(Registration(MadClass.ADMINISTRATION, CLASS_VERSION, (Method.REPORT,), rmpp=True))
        self._channel.watch(self._on_readable)

    @cached_property
    def reports(self) -> asyncio.Queue[bytes]:
        """The Notices received in Reports, after an InformInfo subscription."""
        return asyncio.Queue()

    async def send_query(self, query: SaQuery) -> SaResponse:
        """Raise TimeoutError if the SA does not respond within QUERY_TIMEOUT_S."""
        tid = next(self._tids) & 0xFFFFFFFF
        header = _build_umad_header(
            self._channel.get_agent_id(MadClass.ADMINISTRATION), self.sm_lid, self.sm_sl, self.pkey_index
        )
        self._channel.send(header + query.build_mad(tid))
        response: asyncio.Future[SaResponse] = self._loop.create_future()
        deadline = self._loop.time() + QUERY_TIMEOUT_S
        self._pending[tid] = deadline, response
        self._timer = self._timer or self._loop.call_at(deadline, self._expire_queries, deadline)
        try:
            return await response
        finally:
            del self._pending[tid]

    def _expire_queries(self, now: float) -> None:
        """Fail the queries whose deadline is at or before `now`. One timer serves all queries."""
        self._timer = None
        for deadline, response in self._pending.values():
            if deadline > now:
                self._timer = self._loop.call_at(deadline, self._expire_queries, deadline)
                return
            if not response.done():
                response.set_exception(TimeoutError())

    def _on_readable(self) -> None:
        for packet in iter(self._channel.receive, None):
            self._loop.call_soon_threadsafe(self._handle_packet, packet)

    def _handle_packet(self, packet: bytes) -> None:
        if any(packet[STATUS]):
            return
        mad = packet[HEADER_SIZE:]
        method = SaMad.method.get(mad)
        if method == Method.REPORT:
            self.reports.put_nowait(mad[SA_HEADER_SIZE:])
            self._channel.send(
                Header.from_packet(packet).pack_for_reply() + SaMad(mad).replace(method=Method.REPORT_RESPONSE)
            )
        elif method & RESPONSE_BIT:
            _, response = self._pending.get(SaMad.tid.get(mad) & 0xFFFFFFFF, (0, None))
            if response and not response.done():
                response.set_result(SaResponse.from_mad(mad))
