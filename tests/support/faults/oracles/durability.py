"""Once all SMs have met, every acknowledged change is in effect, unless a conflict was reported."""

from tests.support.faults.configuration import API_PKEYS
from tests.support.faults.history import ABSENT, DRAINED, LEVEL_BY_NAME, UNDRAINED

CONFLICT_CODE = "IW705"


def check_changes(history, tenants, drains, conflict_lines):
    """`tenants` and `drains` are the master's responses. `conflict_lines` are what any SM logged as CONFLICT_CODE."""
    levels = {(pkey, guid): LEVEL_BY_NAME[name] for pkey, members in tenants.items() for guid, name in members.items()}
    for register in dict.fromkeys([*history.writes, *levels, *drains]):
        expected, conflict_values = history.get_possible_values(register)
        if isinstance(register, str):
            name, value = f"drain {register}", DRAINED if register in drains else UNDRAINED
            is_reported = any(register in line for line in conflict_lines)
        elif register[0] in API_PKEYS:
            pkey, guid = f"{register[0]:#06x}", f"{register[1]:#018x}"
            name, value = f"member {guid} of {pkey}", levels.get(register, ABSENT)
            is_reported = any(pkey in line and guid in line for line in conflict_lines)
            if history.has_concurrent_writes():  # a conflict may also be with another register of this PKey or GUID
                conflict_values.add(ABSENT)
        else:
            continue
        if is_reported:
            expected |= conflict_values
        assert value in expected, f"Acknowledged change lost: {name} has level {value}, expected {sorted(expected)}"
