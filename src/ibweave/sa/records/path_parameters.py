"""Select the parameters of a PathRecord: P_Key, SL, MTU, rate and packet lifetime (IBA 15.2.5.16)."""

from typing import NamedTuple

from ibweave.config.qos import QosLevel
from ibweave.sa.component_mask import EXACT_SELECTORS, VALUE_BY_CODE, SelectorConstraint
from ibweave.sa.index.link_capabilities import RATE_BITS, get_mtu_codes, get_rate_codes, supports_sl
from ibweave.sa.index.subnet_index import SubnetIndex, get_usable_pkeys
from ibweave.wire.sa import PathRecord, get_component_names
from ibweave.wire.smp import FULL_MEMBER

# A PathRecord without ServiceID, GIDs and LIDs.
PATH_PARAMETERS = slice(PathRecord.raw_traffic.span.start, PathRecord.size)


class Route(NamedTuple):
    source: int
    destination: int
    forward_capacity: int
    reverse_capacity: int
    routing_sl: int


def compute_path_parameters(
    subnet_index: SubnetIndex, requester: int, mask: int, requested: PathRecord, route: Route
) -> bytes | None:
    """Return the PATH_PARAMETERS bytes, or None if no path satisfies the request.

    Ports of one port class must give the same result: the cache in `PathResolver` relies on it.
    """
    source, destination = route.source, route.destination
    if not (
        route.forward_capacity
        and subnet_index.shares_pkey_with(requester, source)
        and subnet_index.shares_pkey_with(requester, destination)
    ):
        return None
    components = get_component_names(PathRecord, mask)
    qos_level = _select_qos_level(subnet_index, components, requested, route)
    pkey = _select_pkey(subnet_index, components, requested, route, qos_level)
    if pkey is None or (sl := _select_sl(subnet_index, components, requested, route, qos_level, pkey)) is None:
        return None

    rate_code_masks = subnet_index.links.rate_code_masks
    supported_rates = int(rate_code_masks[requester] & rate_code_masks[source] & rate_code_masks[destination])
    capacity = route.forward_capacity & supported_rates
    # The reverse route limits the MTU, since it drops oversized packets, but not the rate, since it only delays them.
    reversible = supports_sl(route.reverse_capacity, sl)
    selected_codes = None
    if reversible:
        two_way_capacity = capacity & (route.reverse_capacity | RATE_BITS)
        selected_codes = _select_mtu_rate_lifetime(subnet_index, mask, requested, route, qos_level, two_way_capacity)
    if selected_codes is None and not ("reversible" in components and requested.reversible):
        reversible = False
        selected_codes = _select_mtu_rate_lifetime(subnet_index, mask, requested, route, qos_level, capacity)
    if selected_codes is None:
        return None
    echoed = {name: getattr(requested, name) for name in components & {"raw_traffic", "flow_label", "traffic_class"}}
    if echoed.get("raw_traffic"):
        pkey = 0
    record = PathRecord.pack(**EXACT_SELECTORS, **echoed, **selected_codes, pkey=pkey, sl=sl, reversible=reversible)
    return record[PATH_PARAMETERS]


def _select_qos_level(
    subnet_index: SubnetIndex, components: frozenset[str], requested: PathRecord, route: Route
) -> QosLevel | None:
    if subnet_index.qos is None:
        return None
    return subnet_index.qos.select_level(
        route.source,
        route.destination,
        requested.pkey if "pkey" in components else None,
        requested.service_high << 56 | requested.service_low if "service_low" in components else None,
        requested.qos_class if "qos_class" in components else None,
    )


def _select_pkey(
    subnet_index: SubnetIndex,
    components: frozenset[str],
    requested: PathRecord,
    route: Route,
    qos_level: QosLevel | None,
) -> int | None:
    if "raw_traffic" in components and requested.raw_traffic and route.source == route.destination:
        return 0  # srp_daemon resolves a port's LID with this query, and a limited member shares no PKey with itself
    tables = subnet_index.snapshot.pkeys
    pkeys = [
        pkey
        for pkey in get_usable_pkeys(tables[route.source], tables[route.destination])
        if not qos_level or qos_level.allows_pkey(pkey)
    ]
    if "pkey" in components:
        return requested.pkey if any(not (pkey ^ requested.pkey) & ~FULL_MEMBER for pkey in pkeys) else None
    return pkeys[0] if pkeys else None


def _select_sl(
    subnet_index: SubnetIndex,
    components: frozenset[str],
    requested: PathRecord,
    route: Route,
    qos_level: QosLevel | None,
    pkey: int,
) -> int | None:
    if qos_level:
        sl = qos_level.sl
    elif "sl" in components:
        sl = requested.sl
    else:
        sl = subnet_index.snapshot.config.partitions.sl_by_pkey.get(pkey & ~FULL_MEMBER, 0)
    sl = route.routing_sl | sl & subnet_index.free_sl_bits
    return sl if supports_sl(route.forward_capacity, sl) and ("sl" not in components or sl == requested.sl) else None


def _select_mtu_rate_lifetime(
    subnet_index: SubnetIndex, mask: int, requested: PathRecord, route: Route, qos_level: QosLevel | None, capacity: int
) -> dict[str, int] | None:
    lifetime = subnet_index.options.subnet_timeout
    if qos_level and qos_level.packet_life is not None:
        lifetime = qos_level.packet_life
    candidates = {
        "mtu": (get_mtu_codes(capacity), qos_level.mtu_limit if qos_level else None),
        "rate": (get_rate_codes(capacity), qos_level.rate_limit if qos_level else None),
        "lifetime": (range(64), 0 if route.source == route.destination else lifetime),
    }
    selected_codes = {}
    for name, (codes, limit) in candidates.items():
        allowed = (code for code in codes if limit is None or VALUE_BY_CODE[name][code] <= VALUE_BY_CODE[name][limit])
        if (best := SelectorConstraint.from_record(requested, mask, name).select_best_code(allowed)) is None:
            return None
        selected_codes[name] = best
    return selected_codes
