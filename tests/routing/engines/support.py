"""Configurations for each engine, and a plain-Python deadlock checker for routes on several VLs."""

import graphlib
from dataclasses import replace

from ibweave.config.configuration import Configuration
from ibweave.config.options import Options
from ibweave.config.parsers.routing_files import RoutingFiles, parse_lft_dump
from ibweave.config.parsers.torus_conf import parse_torus
from ibweave.exporters.opensm_dumps import format_lfts
from ibweave.fabric.name_lookup import find_node
from ibweave.fabric.source import load_fabric
from ibweave.routing.api import plan_routes
from ibweave.routing.multicast import compute_tree_masks
from tests.routing.support import ReferenceTracer
from tests.support.snapshots import build_snapshot


def build_config(engines, files=None, **options):
    return Configuration(
        Options(routing_engine=tuple(engines.split(",")), **options), routing=RoutingFiles(**files or {})
    )


def route_with_engines(fabric, engines, files=None, previous=None, **options):
    routes = plan_routes(fabric, build_config(engines, files, **options), fabric.present, previous)
    assert not routes.internal_errors
    return routes


def get_guid(fabric, name):
    return int(fabric.node_guid[find_node(fabric, name)])


def get_switch_index(fabric, name):
    return int(fabric.switch_index[find_node(fabric, name)])


def copy_without(fabric, *names):
    """Return a copy without the nodes in `names`. A name such as "a b" removes the links between a and b."""
    fabric = fabric.copy()
    for name in names:
        local, *remote = ([find_node(fabric, node_name)] for node_name in name.split())
        ports = fabric.get_node_ports(local)
        if remote:
            fabric.disconnect_ports(
                ports[(fabric.peer[ports] >= 0) & (fabric.port_node[fabric.peer[ports]] == remote[0][0])]
            )
        else:
            fabric.disconnect_ports(ports)
            fabric.present[ports] = False
    return fabric


def build_torus_files(spec, origin=(0, 0, 0), kind="torus"):
    """Build torus_config for a spec such as "torus 4 3 1 1". For any `origin`, the datelines precede sw0-0-0."""
    fabric = load_fabric(spec)
    sizes = list(map(int, spec.split()[1:4]))
    lines = [f"{kind} {' '.join(map(str, sizes))}"]
    for axis, size in enumerate(sizes):
        if size == 1:
            continue
        steps = {"p": 1, "m": -1} if size == 4 else {"p": 1}
        for sign, step in steps.items():
            points = origin, [(coordinate + step * (i == axis)) % sizes[i] for i, coordinate in enumerate(origin)]
            guids = (hex(get_guid(fabric, "sw" + "-".join(map(str, point)))) for point in points)
            lines += [f"{'xyz'[axis]}{sign}_link {' '.join(guids)}", f"{'xyz'[axis]}_dateline {-origin[axis]}"]
    return {"torus": parse_torus("\n".join(lines), "torus-2QoS.conf")}


def format_lft_dump(fabric, routes, lfts=None):
    routes = routes if lfts is None else replace(routes, lfts=lfts)
    return b"".join(format_lfts(build_snapshot(fabric, routes))).decode()


def build_lft_files(fabric, routes, lfts=None):
    return {"tables": parse_lft_dump(format_lft_dump(fabric, routes, lfts), "lfts.dump")}


def can_deadlock(fabric, routes, lfts=None, sl_source=None):
    """Trace every pair of end ports, and a broadcast, through the SL2VL tables, and return whether there is a cycle."""
    tracer = ReferenceTracer(fabric)
    lfts = routes.lfts if lfts is None else lfts
    dependencies = graphlib.TopologicalSorter()

    def get_vl(link, in_port, sl):
        sl2vl = routes.sl_to_vl[fabric.first_port[fabric.switches[link[0]]] + link[1]] if routes.sl_to_vl else bytes(8)
        table_index = in_port if len(sl2vl) > 8 else 0
        return int(sl2vl.hex()[16 * table_index + sl], 16)

    end_ports = {
        port: location
        for location, port in tracer.end_ports.items()
        if fabric.lid[port] and port not in routes.unreachable_ports
    }
    rows = {port: lfts[fabric.lid[port]].tolist() for port in end_ports}
    for source, (switch, first_in_port) in end_ports.items():
        for target in end_ports:
            sl = (sl_source or routes).get_path_sl(fabric, source, target)
            in_port = first_in_port
            in_channel = None
            for link in tracer.trace_path(rows[target], switch)[0]:
                dependencies.add(out_channel := (link, get_vl(link, in_port, sl)), in_channel)
                in_channel = out_channel
                in_port = tracer.links[link][1]

    masks = compute_tree_masks(fabric, routes, fabric.get_end_ports(), fabric.get_end_ports()[:0])
    frontier = {(location, None) for location in end_ports.values()}
    seen = set(frontier)
    while frontier:
        (switch, in_port), in_channel = frontier.pop()
        for port_number in range(16 * masks.shape[1]):
            link = switch, port_number
            if (
                port_number != in_port
                and link in tracer.links
                and masks[switch, port_number // 16] >> port_number % 16 & 1
            ):
                dependencies.add(out_channel := (link, get_vl(link, in_port, 0)), in_channel)
                frontier |= {(tracer.links[link], out_channel)} - seen
                seen |= frontier
    try:
        dependencies.prepare()
    except graphlib.CycleError:
        return True
    return False


def trace_switch_names(fabric, routes, source, target):
    """Return the names of the switches on the route from switch `source` to CA `target`."""
    tracer = ReferenceTracer(fabric)
    port = fabric.first_port[find_node(fabric, target)] + 1
    links, _ = tracer.trace_path(routes.lfts[fabric.lid[port]], get_switch_index(fabric, source))
    return [fabric.format_node(fabric.switches[tracer.links[link][0]]) for link in links]
