"""The engines by their name in routing_engine. An engine's module is imported when the engine first runs."""

from collections.abc import Callable
from typing import NamedTuple

from ibweave.routing.model.request import RoutingRequest
from ibweave.routing.model.result import RoutingResult
lazy from ibweave.routing.engines import auto, from_file, lash_dfsssp, minhop, torus, updn

DEFAULT_ENGINE = "auto"

# Takes a request and the engine name, and returns unverified routes. Raises RoutingError if it cannot route the fabric.
RouteFunction = Callable[[RoutingRequest, str], RoutingResult]


class Engine(NamedTuple):
    load_function: Callable[[], RouteFunction]  # the call resolves the lazy import
    repairs_added_links: bool = False  # if false, added links cause a full reroute, which restores the engine's paths
    supports_repair: bool = True
    obeys_allow_credit_loops: bool = True  # if false, a credit loop is always an error


ENGINES = {
    DEFAULT_ENGINE: Engine(lambda: auto.route_auto, repairs_added_links=True, obeys_allow_credit_loops=False),
    "minhop": Engine(lambda: minhop.route_shortest),
    "sssp": Engine(lambda: minhop.route_shortest),
    "dor": Engine(lambda: minhop.route_by_dimension),
    "updn": Engine(lambda: updn.route_from_roots, repairs_added_links=True),
    "dnup": Engine(lambda: updn.route_from_leaves, repairs_added_links=True),
    "ftree": Engine(lambda: updn.route_fat_tree, repairs_added_links=True),
    "nue": Engine(lambda: lash_dfsssp.route_nue, repairs_added_links=True),
    "dfsssp": Engine(lambda: lash_dfsssp.route_in_layers),
    "lash": Engine(lambda: lash_dfsssp.route_in_layers),
    "torus-2QoS": Engine(lambda: torus.route_torus),
    "file": Engine(lambda: from_file.route_from_file, supports_repair=False),
}
