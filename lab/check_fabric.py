"""Verify the fabric that this process is attached to, whichever SM configured it, and print CheckResult as JSON."""

import json

import numpy as np

from lab.readback import Port, read_fabric, read_lfts

PAIRING_COUNT = 50
COMPILE_ABOVE_HOSTS = 200  # below this, plain Python finishes before Numba has compiled


def trace_route(peer, lfts, switch, target, links):
    """Fill `links` with the ISLs of the route from `switch` to `target`. Return their count, or -1 if it fails."""
    for hops in range(len(links)):
        out_port = lfts[switch, target[2]]
        if switch == target[0] and out_port == target[1]:
            return hops
        links[hops] = switch * 256 + out_port
        switch = peer[switch, out_port]
        if switch < 0:
            break
    return -1


def trace_all_routes(peer, lfts, sender_counts, targets):
    load = np.zeros(peer.size, np.int64)
    turns = np.zeros((peer.size, 256), np.bool_)
    links = np.zeros(64, np.int64)
    unreachable_count = 0
    for switch in np.nonzero(sender_counts)[0]:
        for target in targets:
            hops = trace_route(peer, lfts, switch, target, links)
            unreachable_count += hops < 0
            for i in range(hops):
                load[links[i]] += sender_counts[switch]
                if i:
                    turns[links[i - 1], links[i] % 256] = True
    return unreachable_count, load, turns


def has_cycle(peer, turns):
    in_degrees = np.zeros(len(turns), np.int64)
    remote_switches = peer.reshape(-1)
    for link in np.nonzero(remote_switches >= 0)[0]:
        for out_port in np.nonzero(turns[link])[0]:
            in_degrees[remote_switches[link] * 256 + out_port] += 1
    ready_links = list(np.nonzero((in_degrees == 0) & (remote_switches >= 0))[0])
    while ready_links:
        link = ready_links.pop()
        for out_port in np.nonzero(turns[link])[0]:
            in_degrees[remote_switches[link] * 256 + out_port] -= 1
            if in_degrees[remote_switches[link] * 256 + out_port] == 0:
                ready_links.append(remote_switches[link] * 256 + out_port)
    return in_degrees.any()


def compute_bisection(peer, lfts, hosts, pairings):
    """Return the mean bandwidth of bidirectional flows in random CA pairings. A flow gets 1 / its maximum link load."""
    count = len(hosts) // 2 * 2
    links = np.zeros((count, 64), np.int64)
    hops = np.zeros(count, np.int64)
    total = 0.0
    for order in pairings:
        load = np.zeros(peer.size, np.int32)
        for i in range(count):
            hops[i] = trace_route(peer, lfts, hosts[order[i], 0], hosts[order[i ^ 1]], links[i])
            for link in links[i, : max(hops[i], 0)]:
                load[link] += 1
        for i in range(count):
            if hops[i] >= 0:
                total += 1 / load[links[i, : hops[i]]].max() if hops[i] else 1
    return total / len(pairings) / count


def check_fabric(port: Port) -> dict:
    global trace_route, trace_all_routes, has_cycle, compute_bisection
    fabric = read_fabric(port)
    lfts = read_lfts(port, fabric)
    lids = fabric.get_lids()
    if len(fabric.hosts) > COMPILE_ABOVE_HOSTS:
        import numba

        trace_route, trace_all_routes, has_cycle, compute_bisection = map(
            numba.njit(cache=True), (trace_route, trace_all_routes, has_cycle, compute_bisection)
        )
    peer = np.full((len(lfts), 256), -1, np.int32)
    for local_port, remote_switch in fabric.isls.items():
        peer[local_port] = remote_switch
    hosts, targets, switches = (
        np.array(addresses, np.int32).reshape(-1, 3)
        for addresses in (fabric.hosts, fabric.targets, fabric.switch_targets)
    )
    sender_counts = np.bincount(hosts[hosts[:, 0] >= 0, 0], minlength=len(peer))
    unreachable_count, load, turns = trace_all_routes(peer, lfts, sender_counts, targets)
    if len(targets) > len(hosts):  # with LMC, only the base LIDs count towards the load
        load = trace_all_routes(peer, lfts, sender_counts, hosts)[1]
    to_switches = trace_all_routes(peer, lfts, sender_counts, switches)[0]
    from_switches = trace_all_routes(peer, lfts, (sender_counts == 0) * 1, hosts)[0]
    pairings = np.random.default_rng(7).permuted(np.tile(np.arange(len(hosts)), (PAIRING_COUNT, 1)), axis=1)
    return {
        "switches": len(peer),
        "hosts": len(hosts),
        "unanswered": port.unanswered,
        "inactive_ports": fabric.inactive_ports,
        "bad_lids": len(lids) - len({lid for lid in lids if 0 < lid < 0xC000}),
        "unreachable": int(unreachable_count),
        "switch_unreachable": int(to_switches + from_switches),
        "credit_loop": bool(has_cycle(peer, turns)),
        "max_link_routes": int(load.max(initial=0)),
        "bisection": round(compute_bisection(peer, lfts, hosts, pairings), 3) if len(peer) and len(hosts) > 1 else None,
        "mean_hops": round(load.sum() / max(len(hosts) * (len(hosts) - 1), 1), 3),
    }


if __name__ == "__main__":
    print(json.dumps(check_fabric(Port())))
