"""Topology generators, selected by a specification such as `fattree3 24 cut=0.02 seed=1`.

A generator's parameter names appear in its usage text.
"""

import inspect
import random
import re
from collections.abc import Callable
from itertools import combinations, pairwise, product

from ibweave.fabric.builder import DEFAULT_LINK_RATE, Builder
from ibweave.fabric.model import Fabric
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import MAX_UNICAST_LID
from ibweave.wire.smp import NodeType

OPTIONS_USAGE = "cut=FRACTION, seed=N, spine_hosts=N and link=4xHDR"


class GeneratorBuilder(Builder):
    """A builder with sequentially named CAs and a seeded random number generator."""

    def __init__(self, link: str, seed: int) -> None:
        super().__init__(link)
        self.random = random.Random(seed)
        self._ca_count = 0

    def add_next_ca(self) -> str:
        self._ca_count += 1
        return self.add_ca(f"host{self._ca_count - 1}").description

    def attach_cas(self, switch: str, ca_count: int) -> None:
        self.add_switch(switch)
        for _ in range(ca_count):
            self.add_link(switch, self.add_next_ca())


def _generate_pair(builder: GeneratorBuilder) -> None:
    builder.add_link(builder.add_next_ca(), builder.add_next_ca())


def _generate_star(builder: GeneratorBuilder, hosts: int) -> None:
    builder.attach_cas("sw0", hosts)


def _generate_line(builder: GeneratorBuilder, switches: int, hosts_per_switch: int = 1) -> None:
    for switch in range(switches):
        builder.attach_cas(f"sw{switch}", hosts_per_switch)
    for left, right in pairwise(range(switches)):
        builder.add_link(f"sw{left}", f"sw{right}")


def _generate_fattree2(builder: GeneratorBuilder, radix: int) -> None:
    for leaf in range(radix):
        builder.attach_cas(f"leaf{leaf}", radix // 2)
        for spine in range(radix // 2):
            builder.add_link(f"leaf{leaf}", f"spine{spine}")


def _generate_fattree3(builder: GeneratorBuilder, radix: int, pods: int = 0) -> None:
    half = range(radix // 2)
    for pod in range(pods or radix):
        for leaf in half:
            builder.attach_cas(f"leaf{pod}-{leaf}", len(half))
            for spine in half:
                builder.add_link(f"leaf{pod}-{leaf}", f"spine{pod}-{spine}")
        for spine, core in product(half, half):
            builder.add_link(f"spine{pod}-{spine}", f"core{spine}-{core}")


def _generate_rails(builder: GeneratorBuilder, groups: int, hosts_per_group: int, rails: int, spines: int = 0) -> None:
    """Generate a rail-optimised tree: in each group, the Nth HCA of every host is on the Nth leaf."""
    for group, rail in product(range(groups), range(rails)):
        leaf = f"leaf{group}-{rail}"
        builder.add_switch(leaf)
        for host in range(group * hosts_per_group, (group + 1) * hosts_per_group):
            builder.add_link(leaf, builder.add_ca(f"host{host} mlx5_{rail}").description)
        for spine in range(spines or hosts_per_group):
            builder.add_link(leaf, f"spine{spine}")


def _add_grid_switches(
    builder: GeneratorBuilder, sizes: tuple[int, ...], hosts_per_switch: int
) -> dict[tuple[int, ...], str]:
    names = {}
    for point in product(*map(range, sizes)):
        names[point] = "sw" + "-".join(map(str, point))
        builder.attach_cas(names[point], hosts_per_switch)
    return names


def _generate_torus(builder: GeneratorBuilder, x: int, y: int, z: int, hosts_per_switch: int) -> None:
    names = _add_grid_switches(builder, (x, y, z), hosts_per_switch)
    for (axis, size), point in product(enumerate((x, y, z)), names):
        neighbor = (*point[:axis], (point[axis] + 1) % size, *point[axis + 1 :])
        if size > 2 or neighbor > point:
            builder.add_link(names[point], names[neighbor])


def _generate_hyperx(builder: GeneratorBuilder, x: int, y: int, z: int, hosts_per_switch: int) -> None:
    names = _add_grid_switches(builder, (x, y, z), hosts_per_switch)
    for (axis, size), point in product(enumerate((x, y, z)), names):
        for coordinate in range(point[axis] + 1, size):
            builder.add_link(names[point], names[(*point[:axis], coordinate, *point[axis + 1 :])])


def _generate_dragonfly(
    builder: GeneratorBuilder, switches_per_group: int, hosts_per_switch: int, global_cables: int
) -> None:
    groups = range(switches_per_group * global_cables + 1)
    for group in groups:
        for switch in range(switches_per_group):
            builder.attach_cas(f"g{group}-{switch}", hosts_per_switch)
        for first, second in combinations(range(switches_per_group), 2):
            builder.add_link(f"g{group}-{first}", f"g{group}-{second}")
    for first, second in combinations(groups, 2):
        builder.add_link(f"g{first}-{(second - 1) // global_cables}", f"g{second}-{first // global_cables}")


def _generate_random_rings(builder: GeneratorBuilder, switches: int, degree: int, hosts_per_switch: int) -> None:
    """Generate a union of random rings, which is always connected."""
    for switch in range(switches):
        builder.attach_cas(f"sw{switch}", hosts_per_switch)
    for _ in range(degree // 2):
        ring = builder.random.sample(range(switches), switches)
        for first, second in pairwise(ring + ring[:1]):
            builder.add_link(f"sw{first}", f"sw{second}")


GENERATORS: dict[str, Callable[..., None]] = {
    "pair": _generate_pair,
    "star": _generate_star,
    "line": _generate_line,
    "fattree2": _generate_fattree2,
    "fattree3": _generate_fattree3,
    "rails": _generate_rails,
    "torus": _generate_torus,
    "hyperx": _generate_hyperx,
    "dragonfly": _generate_dragonfly,
    "random": _generate_random_rings,
}


def format_usage(name: str) -> str:
    """Return the usage text of the generator `name`, such as `fattree3 RADIX [PODS]`."""
    _, *parameters = inspect.signature(GENERATORS[name]).parameters.values()
    return " ".join(
        [
            name,
            *(
                parameter.name.upper() if parameter.default is parameter.empty else f"[{parameter.name.upper()}]"
                for parameter in parameters
            ),
        ]
    )


def generate_fabric(spec: str) -> Fabric:
    """Generate the topology that `spec` describes. An option is written `cut=0.02` or `--cut 0.02`."""
    name, *words = re.sub(r"--([\w-]+)[\s=]+", r"\1=", spec).split()
    name = name.lower()
    options = dict(word.lower().replace("spine-", "spine_").split("=", 1) for word in words if "=" in word)
    spec_error = OperatorError(
        f"{spec!r} is not a valid shape", f"Use `{format_usage(name)}`, and any of {OPTIONS_USAGE}"
    )
    try:
        sizes = [int(word) for word in words if "=" not in word]
        builder = GeneratorBuilder(options.pop("link", DEFAULT_LINK_RATE), int(options.pop("seed", 1)))
        cut_fraction = float(options.pop("cut", 0))
        spine_hosts = int(options.pop("spine_hosts", 0))
        inspect.signature(GENERATORS[name]).bind(builder, *sizes)
    except TypeError, ValueError:
        raise spec_error from None
    if options or not 0 <= cut_fraction <= 1 or not all(0 <= size <= MAX_UNICAST_LID for size in (*sizes, spine_hosts)):
        raise spec_error
    GENERATORS[name](builder, *sizes)
    if not builder.nodes:
        raise spec_error
    _apply_options(builder, cut_fraction, spine_hosts)
    return builder.build()


def _apply_options(builder: GeneratorBuilder, cut_fraction: float, spine_hosts: int) -> None:
    switches = [node for node in builder.nodes.values() if node.node_type == NodeType.SWITCH]
    leaves = {link.local.index for link in builder.links if link.remote.node_type == NodeType.CA}
    for switch in switches:
        if switch.index not in leaves:
            builder.attach_cas(switch.description, spine_hosts)
    radix = max((switch.ports for switch in switches), default=0)
    for switch in switches:
        switch.ports = radix
    builder.links = [
        link
        for link in builder.links
        if link.remote.node_type != NodeType.SWITCH or builder.random.random() >= cut_fraction
    ]
