"""Every endpoint answers. `ApiClient.call` raises AssertionError for a 500."""

import functools
from http import HTTPStatus

from tests.support.faults.client import ENDPOINT_BY_ROUTE
from tests.support.faults.operations import format_guid

UNUSED_PKEY = "0x0099"
EXPORT_FORMATS = ("ibnetdiscover", "slurm", "json", "dot")
CONSTANT_ROUTES = ("GET /openapi.json",)  # independent of the state and slow, so called once per process


async def call_all_endpoints(cluster, sm_port, random):
    """Call each endpoint of the SM at `sm_port`. A master must answer each GET with 200."""
    fabric, client = cluster.fabric, cluster.clients[sm_port]
    source = format_guid(cluster.get_guid(random.choice(cluster.hosts)))
    destination = format_guid(cluster.get_guid(sm_port))
    is_master = cluster.running[sm_port].is_master
    # The changes are no-ops or are refused: the schedule has made real ones, and each costs a pass.
    parameters = {
        "GET /v1/path": {"source": source, "destination": destination},
        "GET /v1/export/{format}": {"format": random.choice(EXPORT_FORMATS)},
        "GET /v1/partitions/{pkey}": {"pkey": "0x7fff"},
        "POST /v1/partitions/{pkey}/add": {"pkey": "0x7fff", "members": [source]},
        "POST /v1/partitions/{pkey}/remove": {"pkey": UNUSED_PKEY, "members": [source]},
        "DELETE /v1/partitions/{pkey}": {"pkey": UNUSED_PKEY},
        "POST /v1/jobs": {"name": "unused", "hosts": "no-such-host"},
        "DELETE /v1/jobs/{name}": {"name": "unused"},
        "POST /v1/drain": {"target": source},
        "POST /v1/undrain": {"target": source},
        "POST /v1/forget": {"target": source},
        "POST /v1/session": {"ticket": "expired"},
        "POST /v1/sim/faults": {"port": source, "fault": "plug"},
        "POST /ufmRest/resources/pkeys": {"pkey": "0x7fff", "guids": [source]},
        "POST /ufmRest/actions/remove_guids_from_pkey": {"pkey": UNUSED_PKEY, "guids": [source]},
    }
    called_routes = _get_called_constant_routes()
    for route in sorted(ENDPOINT_BY_ROUTE.keys() - called_routes, key=lambda route: ("handover" in route, route)):
        status, body = await client.call(route, **parameters.get(route, {}))
        if is_master and route.startswith("GET") and route != "GET /v1/path":  # `source` may be cut off
            assert status == HTTPStatus.OK, f"{route} answers {status} at {fabric.format_port(sm_port)}: {body}"
    called_routes.update(CONSTANT_ROUTES)


@functools.cache
def _get_called_constant_routes():
    return set()
