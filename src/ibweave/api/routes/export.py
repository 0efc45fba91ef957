"""The endpoint that exports the topology in other programs' formats."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from ibweave.api.context import ApiContext
from ibweave.api.encoding import encode_json
from ibweave.api.link_status import LinkStatus
from ibweave.api.routes.topology import build_node_records
from ibweave.fabric.exports import generate_graphviz_lines, generate_slurm_lines
from ibweave.fabric.formats.writer import generate_topology_lines

JSON_MEDIA_TYPE = "application/json"
TEXT_MEDIA_TYPE = "text/plain; charset=utf-8"


class StreamedBody(NamedTuple):
    """A response body whose chunks are generated while it is sent."""

    media_type: str
    chunks: Iterable[bytes]


class ExportQuery(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal["ibnetdiscover", "slurm", "json", "dot"]


def export_topology(api_context: ApiContext, query: ExportQuery) -> StreamedBody:
    """Export the topology in ibnetdiscover's format, as Slurm's topology.conf, as JSON, or as Graphviz DOT."""
    topology_view = api_context.get_topology_view()
    if query.format == "json":
        return StreamedBody(JSON_MEDIA_TYPE, _encode_topology_json(LinkStatus(api_context)))
    if query.format == "ibnetdiscover":
        lines = generate_topology_lines(topology_view.fabric, topology_view.snapshot.local_port)
    else:
        format_lines = generate_slurm_lines if query.format == "slurm" else generate_graphviz_lines
        lines = format_lines(topology_view.fabric, topology_view.layout.local_ports, topology_view.layout.remote_ports)
    return StreamedBody(TEXT_MEDIA_TYPE, (f"{line}\n".encode() for line in lines))


def encode_json_array(items: Iterable[object]) -> Iterator[bytes]:
    yield b"["
    for index, item in enumerate(items):
        yield (b",\n" if index else b"") + encode_json(item)
    yield b"]\n"


def _encode_topology_json(link_status: LinkStatus) -> Iterator[bytes]:
    yield b'{"nodes":'
    yield from encode_json_array(
        build_node_records(link_status.topology_view, np.arange(link_status.topology_view.fabric.node_count))
    )
    yield b',"links":'
    yield from encode_json_array(link_status.build_link_records(np.sort(link_status.topology_view.layout.local_ports)))
    yield b"}\n"
