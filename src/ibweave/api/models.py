"""The API's response types. The OpenAPI schemas are generated from them, docstrings included."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

NodeKind = Literal["host", "switch", "router"]


class ErrorResponse(Struct):
    """The response to any failed request."""

    error: str


class Copies(Struct):
    """How many disks hold the run-time configuration, and the known standbys or store members that lack it."""

    count: int
    unreachable: tuple[str, ...]


class ActionResult(Struct):
    message: str
    copies: Copies | UnsetType = UNSET  # only in the response to a change


class PortReference(Struct):
    """A port. `index` is its port index in the map: the node's `first_port` plus the port number."""

    name: str
    guid: str
    port: int
    index: int


class Event(Struct):
    """A log entry, or an active alarm, whose `time` is when it was raised. `ports` are port indexes in the map."""

    serial: int
    time: float
    severity: Literal["error", "warning", "info"]
    text: str
    ports: tuple[int, ...]
    code: str | None
    title: str | None
    advice: str | None


class Events(Struct):
    """Pass `last` as `after` in the next request. `missed` counts the events already dropped from the history."""

    events: list[Event]
    last: int
    missed: int


class ManagerInfo(Struct):
    guid: str
    name: str | None
    state: str
    priority: int
    is_this: bool


class Job(Struct):
    """`share` is the fraction of link rate that a flow model predicts, and `bottleneck` the link that limits it.

    A job is `pending` until its routes are in the switches, and `untuned` if the routing engine cannot tune them.
    """

    name: str
    hosts: str
    pattern: str
    host_count: int
    port_count: int
    absent_port_count: int
    added_at: float
    expires_at: float
    state: Literal["pending", "tuned", "untuned"] = "pending"
    share: float | None = None
    bottleneck: str | None = None
    copies: Copies | UnsetType = UNSET  # only in the response to a change


class Capacity(Struct):
    """The fraction of the bandwidth of the ISLs that are up which all drains together leave, overall and at worst."""

    fabric: float
    worst_switch: str
    at_worst_switch: float


class RouteQuality(Struct):
    """The ratios compare the routes with fresh routes on the same fabric. They are null until measured."""

    state: Literal["balanced", "pending", "rebalancing", "degraded"]
    max_link_load_ratio: float | None
    bisection_ratio: float | None
    reason: str | None


class RebalanceResult(Struct):
    blocks_changed: int
    route_quality: RouteQuality | None


class Drain(Struct):
    """`routes_left` counts the LFT entries for HCA LIDs that still use the target; null if there are no routes."""

    target: str
    name: str
    routes_left: int | None
    copies: Copies | UnsetType = UNSET  # only in the response to a change
    capacity: Capacity | UnsetType = UNSET  # likewise


class Totals(Struct):
    """`host_cables_down` names the first few down HCA links. Hosts reboot routinely, so these raise no alarm."""

    hosts: int
    switches: int
    cables: int
    cables_down: int
    host_cables_down: list[str]
    engine: str | None


class Status(Struct):
    """`fabric` is null until this SM is master and the subnet is up. `findings` are sorted by severity and code."""

    healthy: bool
    state: Literal["master", "standby", "discovering", "not_active"]
    summary: str
    stage: str | None
    simulated: bool
    version: str
    uptime_s: float
    master: str | None
    managers: list[ManagerInfo]
    fabric: Totals | None
    repairs: int
    last_repair_ms: float | None
    route_quality: RouteQuality | None
    left_out: list[str]
    drains: list[Drain]
    copies: Copies
    finding_counts: dict[str, int]
    findings: list[Event]


class MapNodes(Struct):
    """Columns indexed by node. Hosts are at level 0, and leaves at 1."""

    name: list[str]
    guid: list[str]
    kind: list[NodeKind]
    level: list[int]
    first_port: list[int]


class MapCables(Struct):
    """Columns indexed by link, down links included: the two port indexes, and their nodes."""

    near: list[int]
    far: list[int]
    near_node: list[int]
    far_node: list[int]


class Map(Struct):
    """`nodes` and `cables` are null if the request gave the current `layout`.

    `lid` and `present` are indexed by node, and the other lists by link: `state` is an index into `states`, and
    `load` is the utilisation of the busier direction, in percent of `gbps`.
    """

    layout: str
    nodes: MapNodes | None
    cables: MapCables | None
    lid: list[int]
    present: list[bool]
    states: tuple[str, ...]
    state: list[int]
    gbps: list[float]
    load: list[int]


class NodePort(Struct):
    port: int
    guid: str
    lid: int


class Node(Struct):
    """`addresses` are the node's end ports."""

    name: str
    guid: str
    kind: NodeKind
    level: int
    present: bool
    ports: int
    cables: int
    addresses: list[NodePort]


class Link(Struct):
    """`sent_gbps` is the traffic from `near` to `far`. `errors` is the sum of the link error counters of both ends."""

    near: PortReference
    far: PortReference
    state: str
    rate: str | None
    gbps: float
    load: int
    sent_gbps: float
    received_gbps: float
    errors: int


class Path(Struct):
    """The links that the LFTs forward a packet over. `pkeys` are those that allow the two ports to communicate."""

    source: PortReference
    destination: PortReference
    source_lid: int
    destination_lid: int
    hops: list[Link]
    arrives: bool
    sl: int
    pkeys: list[str]


class SaRequester(Struct):
    port: PortReference
    requests: int


class Top(Struct):
    """`round_s` is the PerfMgr sweep interval. SA requests are counted since the SM started."""

    links: list[Link]
    clients: list[SaRequester]
    round_s: float


class Group(Struct):
    mgid: str
    mlid: str
    pkey: str
    mtu: int | None
    gbps: float | None
    sl: int
    configured: bool
    members: list[str]


class PartitionMember(Struct):
    guid: str
    name: str | None
    membership: str
    in_hardware: bool


class Partition(Struct):
    """`full` and `limited` count the HCA ports with the P_Key. In a list, only API partitions have `members`.

    In the response to a change, `members` has only those that the request named. `withheld` has the GUIDs of the ports
    that do not get the P_Key because changes at two SMs conflict.
    """

    pkey: str
    name: str
    source: Literal["api", "configuration"]
    full: int
    limited: int
    members: list[PartitionMember]
    withheld: list[str]
    warnings: list[str]
    copies: Copies | UnsetType = UNSET  # only in the response to a change


class PageLink(Struct):
    url: str


class Session(Struct):
    """Send it as `Authorization: Bearer TOKEN`. It allows reads, and fault injection in a simulated fabric."""

    token: str
