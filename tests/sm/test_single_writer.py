"""`FabricState` is the only writer of the observed fabric.

The check reads the source, because read-only arrays would make Numba compile each routing kernel a second time.
"""

import ast
from pathlib import Path

import pytest

import ibweave.sm
from ibweave.fabric.model import Fabric
from ibweave.sm.state.fabric_state import FabricState

SM_DIRECTORY = Path(ibweave.sm.__file__).parent
OWNER_NAMES = {"fabric", "_fabric", "fabric_state", "_fabric_state"}
STATE_ATTRIBUTES = {*vars(Fabric()), *vars(FabricState())}
FABRIC_MUTATORS = {"add_nodes", "reassign_nodes", "connect_ports", "disconnect_ports"}
IN_PLACE_METHODS = {"fill", "sort", "put", "resize", "clear", "update", "pop"}
IN_PLACE_FUNCTIONS = {"set_column", "copyto", "put", "putmask", "place", "at", "setattr"}  # write their first argument


def get_last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def is_state(node, aliases):
    """Return whether `node` is a state attribute, a local alias of one, or a subscript of either."""
    match node:
        case ast.Subscript(value=value):
            return is_state(value, aliases)
        case ast.Attribute(value=owner, attr=name):
            return name in STATE_ATTRIBUTES and get_last_name(owner) in OWNER_NAMES
        case ast.Name(id=name):
            return name in aliases
    return False


def find_aliases(function):
    aliases = set()
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                pairs = zip(targets, values, strict=False)
            case ast.Assign(targets=targets, value=value):
                pairs = ((target, value) for target in targets)
            case _:
                continue
        for target, value in pairs:
            if isinstance(target, ast.Name) and isinstance(value, ast.Attribute) and is_state(value, ()):
                aliases.add(target.id)
    return aliases


def is_write(node, aliases):
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            return is_state(node, aliases)
        case ast.AugAssign(target=ast.Name(id=name)):
            return name in aliases
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in FABRIC_MUTATORS:
            return get_last_name(owner) in OWNER_NAMES
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in IN_PLACE_METHODS and is_state(
            owner, aliases
        ):
            return True
        case ast.Call(func=function, args=arguments, keywords=keywords):
            outputs = [keyword.value for keyword in keywords if keyword.arg == "out"]
            if get_last_name(function) in IN_PLACE_FUNCTIONS:
                outputs += arguments[:1]
            return any(is_state(output, aliases) for output in outputs)
    return False


def find_write_lines(source):
    lines = set()
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            aliases = find_aliases(function)
            lines.update(node.lineno for node in ast.walk(function) if is_write(node, aliases))
    return sorted(lines)


def test_no_module_outside_the_state_package_writes_the_observed_fabric():
    paths = [path for path in SM_DIRECTORY.rglob("*.py") if path.parent != SM_DIRECTORY / "state"]
    assert paths
    assert [f"{path}:{line}" for path in paths for line in find_write_lines(path.read_text())] == []


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("context.fabric.lid[ports] = 0", True),
        ("self._fabric_state.revision += 1", True),
        ("first, fabric_state.known_peer = pair", True),
        ("peer = fabric.peer; peer[ports] = 0", True),
        ("count, present = 0, fabric.present; present &= mask", True),
        ("fabric.connect_ports(local, remote)", True),
        ("fabric_state.m_key.fill(0)", True),
        ("PortInfo.state.set_column(fabric.port_info, 1)", True),
        ("np.add(first, second, out=fabric.lid)", True),
        ("peer = fabric.peer.copy(); peer[ports] = 0", False),
        ("usable[fabric.peer[ports]] = True", False),
        ("fabric_state.store_lids(ports, lids)", False),
    ],
)
def test_the_check_distinguishes_writes_from_reads(statement, expected):
    assert bool(find_write_lines(f"def run(): {statement}")) == expected
