"""Loads the FABRIC argument of every command: a topology file, or a generator specification."""

import os
from collections.abc import Callable
from pathlib import Path

from ibweave.fabric.formats.parser import MAX_FILE_CHARACTERS, parse_topology
from ibweave.fabric.generators import GENERATORS, format_usage, generate_fabric
from ibweave.fabric.model import Fabric
from ibweave.util.errors import OperatorError
from ibweave.util.files import read_text
from ibweave.util.formatting import format_count
from ibweave.wire.mad import MAX_UNICAST_LID


def load_fabric(spec: str, warn: Callable[[str], None] | None = None, keep_lids: bool = False) -> Fabric:
    """Return the fabric with all links Active. `warn` is called for input that is omitted.

    LIDs are sequential, unless `keep_lids` is set and the file has LIDs.
    """
    fabric = _read_or_generate(spec, warn, keep_lids)
    if warn and (excess_count := len(fabric.get_end_ports()) - MAX_UNICAST_LID) > 0:
        warn(f"{format_count(excess_count, 'port')} without a LID: the limit is {MAX_UNICAST_LID:,} unicast LIDs")
    return fabric


def _read_or_generate(spec: str, warn: Callable[[str], None] | None, keep_lids: bool) -> Fabric:
    first_word, *_ = [*spec.lower().split(), ""]
    if first_word in GENERATORS and not os.path.isfile(spec):  # noqa: PTH113 - Path.is_file raises on a long name
        return generate_fabric(spec)
    if not os.path.lexists(spec):
        usages = "; ".join(map(format_usage, GENERATORS))
        raise OperatorError(f"{spec!r} is neither a file nor a shape", f"Specify a topology file, or one of: {usages}")
    return parse_topology(read_text(Path(spec), MAX_FILE_CHARACTERS), spec, warn, keep_lids)
