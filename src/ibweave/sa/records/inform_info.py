"""InformInfo: subscriptions to traps and notices (IBA 13.4.11)."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ibweave.fabric.model import NONE
from ibweave.sa import error_codes
from ibweave.sa.component_mask import match_component_mask, stack_records
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.request import RecordChunks, SaError, SaRequest
from ibweave.wire.sa import InformInfo, InformInfoRecord, SaStatus
from ibweave.wire.smp import Notice, Trap
from ibweave.wire.umad import Header

MAX_SUBSCRIPTIONS_PER_PORT = 256
PORTS_PER_CHUNK = 256
ANY, ANY_PRODUCER = 0xFFFF, 0xFFFFFF
SECURITY_TRAPS = range(Trap.BAD_M_KEY, Trap.BAD_P_KEY_AT_SWITCH + 1)

SubscriptionKey = tuple[bytes, bytes]  # unique among one port's subscriptions


class SubscriberQp(NamedTuple):
    port: int
    gid: bytes  # from the GRH, or empty: virtual functions share a port
    qpn: int


class Subscription(NamedTuple):
    port: int
    address: Header  # source address of the request: QPN, and GRH if present
    inform_info: InformInfo
    trusted: bool

    @property
    def qp(self) -> SubscriberQp:
        return SubscriberQp(self.port, self.address.gid if self.address.grh_present else b"", self.address.qpn)

    def build_record(self, subnet_index: SubnetIndex) -> bytes:
        record = InformInfoRecord.pack(subscriber_gid=subnet_index.get_gid(self.port))
        header = record[: InformInfoRecord.inform_info.span.start]
        return (header + self.inform_info.data).ljust(InformInfoRecord.size, b"\0")

    def matches_notice(self, subnet_index: SubnetIndex, notice: Notice) -> bool:
        inform_info = self.inform_info
        if notice.is_generic and notice.trap in SECURITY_TRAPS and not self.trusted:
            return False
        if gid := inform_info.gid:
            issuer_matches = (
                subnet_index.find_port_by_gid(gid) == subnet_index.find_port_by_gid(notice.issuer_gid) != NONE
            )
        else:
            first_lid = inform_info.first_lid
            issuer_matches = first_lid == ANY or first_lid <= notice.issuer_lid <= (inform_info.last_lid or first_lid)
        return (
            issuer_matches
            and bool(inform_info.is_generic) == bool(notice.is_generic)
            and inform_info.trap in (ANY, notice.trap)
            and inform_info.type in (ANY, notice.type)
            and inform_info.producer in (ANY_PRODUCER, notice.producer)
        )


class SubscriptionTable:
    """Subscriptions by port. A request affects only the requester's own, so no port can cancel another's."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._by_port: dict[int, dict[SubscriptionKey, Subscription]] = {}
        self._by_trap: defaultdict[int, dict[tuple[int, SubscriptionKey], Subscription]] = defaultdict(dict)
        self._on_change = on_change

    def get_subscriptions(self) -> list[Subscription]:
        return [
            subscription
            for port_subscriptions in self._by_port.values()
            for subscription in port_subscriptions.values()
        ]

    def has_subscribers(self, trap: int) -> bool:
        return bool(self._by_trap.get(trap) or self._by_trap.get(ANY))

    def get_subscribers(self, trap: int) -> list[Subscription]:
        """Return the subscriptions to `trap`.

        Indexed by trap number: SRP initiators subscribe on every host, but not to the many group notices of a boot.
        """
        return [
            subscription
            for trap_number in sorted({trap, ANY})
            for subscription in self._by_trap.get(trap_number, {}).values()
        ]

    def handle_set(self, subnet_index: SubnetIndex, request: SaRequest) -> bytes:
        requested = InformInfo(request.record[: InformInfo.size])
        address = Header.from_packet(request.packet)
        inform_info = InformInfo(requested.replace(subscribe=1, qpn=address.qpn & 0xFFFFFF))
        subscription = Subscription(request.requester, address, inform_info, bool(request.sa_key))
        port_subscriptions = self._by_port.get(request.requester, {})
        key = _get_key(subscription)
        if requested.subscribe == 0 and key in port_subscriptions:
            self._remove_subscription(request.requester, key)
        elif requested.subscribe == 1 and _is_allowed(subnet_index, subscription):
            if len(port_subscriptions) >= MAX_SUBSCRIPTIONS_PER_PORT and key not in port_subscriptions:
                cause = f"reached the limit of {MAX_SUBSCRIPTIONS_PER_PORT} InformInfo subscriptions per port"
                raise SaError(SaStatus.NO_RESOURCES, error_codes.LIMIT_EXCEEDED, cause)
            self.add_subscription(subscription)
        else:
            raise SaError(SaStatus.INVALID_REQUEST)
        return requested.data

    def add_subscription(self, subscription: Subscription) -> None:
        port = subscription.port
        key = _get_key(subscription)
        self._by_port.setdefault(port, {})[key] = self._by_trap[subscription.inform_info.trap][port, key] = subscription
        self._on_change()

    def remove_ports(self, ports: list[int]) -> None:
        for port in self._by_port.keys() & ports:
            for key in list(self._by_port[port]):
                self._remove_subscription(port, key)

    def remove_qp(self, qp: SubscriberQp) -> None:
        for key, subscription in list(self._by_port.get(qp.port, {}).items()):
            if subscription.qp == qp:
                self._remove_subscription(qp.port, key)

    def search_records(self, subnet_index: SubnetIndex, request: SaRequest) -> RecordChunks:
        ports = list(self._by_port)
        for start in range(0, len(ports), PORTS_PER_CHUNK):
            visible_ports = (
                port
                for port in ports[start : start + PORTS_PER_CHUNK]
                if subnet_index.shares_pkey_with(request.requester, port)
            )
            records = (
                subscription.build_record(subnet_index)
                for port in visible_ports
                for subscription in self._by_port.get(port, {}).values()
            )
            rows = stack_records(InformInfoRecord, records)
            if not request.sa_key:
                InformInfo.qpn.set_column(rows[:, InformInfoRecord.inform_info.span], 0)
            yield rows[match_component_mask(rows, InformInfoRecord, request.record, request.mask)].tobytes()

    def _remove_subscription(self, port: int, key: SubscriptionKey) -> None:
        del self._by_trap[self._by_port[port].pop(key).inform_info.trap][port, key]
        self._on_change()


def _get_key(subscription: Subscription) -> SubscriptionKey:
    """Return the subscription's key. It includes the GRH's GID, because virtual functions share a LID."""
    filter_bytes = subscription.inform_info.replace(response_time=0, reserved_1=0, reserved_2=0, reserved_3=0)
    return subscription.qp.gid, filter_bytes


def _is_allowed(subnet_index: SubnetIndex, subscription: Subscription) -> bool:
    """Return whether the subscription is permitted. Any LID range is, because each Report has a partition check."""
    inform_info = subscription.inform_info
    if inform_info.is_generic and inform_info.trap in SECURITY_TRAPS and not subscription.trusted:
        return False
    if inform_info.gid:
        port = subnet_index.find_port_by_gid(inform_info.gid)
        return port != NONE and subnet_index.shares_pkey_with(subscription.port, port)
    return inform_info.first_lid == ANY or inform_info.first_lid <= (inform_info.last_lid or inform_info.first_lid)
