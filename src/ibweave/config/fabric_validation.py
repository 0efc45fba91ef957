"""Validates a configuration against a fabric: unmatched GUIDs and names, and ports below the IPoIB rate or MTU."""

from collections.abc import Iterable, Iterator

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.config.diagnostics import ConfigWarning, quote_text
from ibweave.config.error_codes import NOT_ON_FABRIC, TOO_SLOW_FOR_GROUP
from ibweave.config.partitions import PortKeyword
from ibweave.config.qos import QosSelector
from ibweave.fabric.model import NONE, Fabric
from ibweave.util.formatting import decode_node_description, format_guid
from ibweave.wire.rates import MTU_BYTES, RATE_GBPS
from ibweave.wire.smp import FULL_MEMBER, PortInfo


def validate_against_fabric(config: Configuration, fabric: Fabric, sm_port: int) -> list[ConfigWarning]:
    return [
        *_find_unmatched_guids(config, fabric),
        *_find_unmatched_qos_ports(config, fabric, sm_port),
        *_find_slow_ports(config, fabric, sm_port),
    ]


def _find_unmatched_guids(config: Configuration, fabric: Fabric) -> Iterator[ConfigWarning]:
    end_ports = fabric.get_end_ports()
    port_guids = set(fabric.port_guid[end_ports].tolist())
    port_of_node = dict(zip(fabric.node_guid[fabric.port_node[end_ports]].tolist(), end_ports.tolist(), strict=True))
    all_guids = port_guids | port_of_node.keys()

    def check_guids(source: str, guids: Iterable[int], known_guids: set[int]) -> Iterator[ConfigWarning]:
        for guid in dict.fromkeys(guids):
            if guid in known_guids:
                continue
            text = f"{source}: {format_guid(guid)} matches nothing"
            if (port := port_of_node.get(guid)) is not None:
                text += (
                    f"; it is a node GUID, and {fabric.format_port(port)} is {format_guid(int(fabric.port_guid[port]))}"
                )
            yield ConfigWarning(NOT_ON_FABRIC, text)

    for rule in config.partitions.rules:
        guids = (guid_or_class for guid_or_class, _ in rule.members if not isinstance(guid_or_class, PortKeyword))
        yield from check_guids(f"{config.options.partition_config_file}:{rule.line}", guids, port_guids)

    files = config.routing
    seeds = files.torus.seeds if files.torus else ()
    guids_by_key: dict[str, tuple[Iterable[int], set[int]]] = {
        "cn_guid_file": (files.compute_nodes, port_guids),
        "io_guid_file": (files.io_nodes, port_guids),
        "guid_routing_order_file": (files.routing_order, port_guids),
        "root_guid_file": (files.roots, all_guids),
        "ids_guid_file": (files.ids, all_guids),
        "port_search_ordering_file": (files.port_order, all_guids),
        "hop_weights_file": ([guid for guid, _ in files.hop_weights], all_guids),
        "port_prof_ignore_file": ([guid for guid, _ in files.ignored_ports], all_guids),
        "lfts_file": (files.tables, all_guids),
        "torus_config": (
            [guid for seed in seeds for link in seed.links for guid in (link.origin, link.neighbour)],
            all_guids,
        ),
        "node_name_map_name": (config.names, set(port_of_node)),
    }
    for key, (listed_guids, known_guids) in guids_by_key.items():
        yield from check_guids(str(getattr(config.options, key)), listed_guids, known_guids)
    yield from check_guids("guid", filter(None, [config.options.guid]), port_guids)
    yield from check_guids("allowed_sm_guids", filter(None, config.options.allowed_sm_guids), port_guids)


def _find_unmatched_qos_ports(config: Configuration, fabric: Fabric, sm_port: int) -> Iterator[ConfigWarning]:
    if not config.qos:
        return
    selector = QosSelector(config.qos, config.partitions, fabric, sm_port)
    for group in config.qos.port_groups:
        members = np.flatnonzero(selector.compute_port_mask(group))
        guids = fabric.port_guid[members]
        names = {
            (decode_node_description(bytes(fabric.description[fabric.port_node[port]])), int(fabric.port_number[port]))
            for port in (members if group.port_names else ())
        }
        missing = [
            quote_text(f"{name}/P{port_number}")
            for name, port_number in group.port_names
            if (name, port_number) not in names
        ]
        missing += [
            "-".join(map(format_guid, sorted({minimum, maximum})))
            for minimum, maximum in group.guids
            if not np.any((guids >= minimum) & (guids <= maximum))
        ]
        source = f"{config.options.qos_policy_file}: in port group {quote_text(group.name)}"
        yield from (ConfigWarning(NOT_ON_FABRIC, f"{source}, {each} matches nothing") for each in missing)


def _find_slow_ports(config: Configuration, fabric: Fabric, sm_port: int) -> Iterator[ConfigWarning]:
    ca_ports = fabric.get_ca_ports()
    ca_ports = ca_ports[fabric.peer[ca_ports] != NONE]
    mtu_caps = PortInfo.mtu_cap.get_column(fabric.port_info)
    gbps = fabric.get_link_gbps(ca_ports)
    mtus = np.minimum(mtu_caps[ca_ports], mtu_caps[fabric.peer[ca_ports]])
    memberships = config.partitions.compute_memberships(fabric, sm_port)
    for group in config.partitions.groups:
        if not group.is_broadcast:
            continue
        pkey = group.pkey & ~FULL_MEMBER
        rate = RATE_GBPS[group.rate]
        for index in np.flatnonzero((gbps < rate) | (mtus < group.mtu)):
            if memberships[ca_ports[index]] & {pkey, group.pkey}:
                if gbps[index] < rate:
                    actual = f"link is {gbps[index]:g} Gb/s"
                    required = f"{rate:g}"
                else:
                    actual = f"MTU is {MTU_BYTES.get(int(mtus[index]), 0)}"
                    required = str(MTU_BYTES[group.mtu])
                port_name = fabric.format_port(ca_ports[index])
                partition = f"{quote_text(config.partitions.names[pkey])} ({pkey:#06x})"
                text = f"{port_name}: {actual}, the broadcast group of {partition} needs {required}"
                yield ConfigWarning(TOO_SLOW_FOR_GROUP, text)
