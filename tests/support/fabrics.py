"""Comparing fabrics whose nodes may be in any order."""


def list_links(fabric):
    """Map each end of each link, by GUID and name, to the remote end and the link's rate."""

    def describe_port(port):
        node = fabric.port_node[port]
        return (
            int(fabric.node_guid[node]),
            fabric.format_node(node),
            int(fabric.port_number[port]),
            int(fabric.port_guid[port]),
        )

    ports = fabric.get_linked_ports()
    return {
        describe_port(port): (describe_port(fabric.peer[port]), gbps)
        for port, gbps in zip(ports, fabric.get_link_gbps(ports), strict=True)
    }
