"""Single faults that stay in effect across a takeover, and the one alarm that each must raise."""

from functools import partial

from tests.support.faults.oracles import alarms


def list_lasting_faults(cluster, injector):
    """Return {kind: [(injecting function, alarm code, ports)]}. No fault separates SMs, or switches from each other."""
    fabric = cluster.fabric
    nodes, peers = fabric.port_node.tolist(), fabric.peer.tolist()
    edges = {isl: {nodes[isl], nodes[peers[isl]]} for isl in cluster.get_isls()}
    switches = set(fabric.switches.tolist())
    sm_switches = {nodes[port] if nodes[port] in switches else nodes[peers[port]] for port in cluster.priorities}
    leaves = {nodes[peers[host]] for host in cluster.hosts}
    faults = {}
    for isl in edges:
        if _is_connected(switches, [edge for other, edge in edges.items() if other != isl]):
            fault = partial(injector.unplug_port, isl), alarms.LINK_DOWN_CODE, (isl, peers[isl])
            faults.setdefault("cut", []).append(fault)
    for switch in sorted(switches - sm_switches):
        if _is_connected(switches - {switch}, [edge for edge in edges.values() if switch not in edge]):
            ports = (fabric.first_port[switch],)
            code = alarms.HOSTS_CUT_OFF_CODE if switch in leaves else alarms.LINK_DOWN_CODE
            faults.setdefault("power off", []).append((partial(injector.power_off_node, switch), code, ports))
            faults.setdefault("hang", []).append(
                (partial(injector.hang_switch, switch), alarms.UNRESPONSIVE_CODE, ports)
            )
    return faults


def _is_connected(nodes, edges):
    reached = {min(nodes)}
    while frontier := [edge for edge in edges if edge & reached and edge - reached]:
        reached.update(*frontier)
    return reached == nodes
