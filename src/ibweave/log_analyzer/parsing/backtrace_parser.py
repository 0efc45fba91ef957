"""Parses a gdb backtrace for the crashing function, the SM's activity, and null pointer arguments."""

import re
from functools import cache

from ibweave.log_analyzer.rules.rule import ERROR, WARNING, Rule

_FRAME = re.compile(r"#(\d+)\s+(?:0x[0-9a-f\n]+\s+in\s+)?(<signal|[\w?]+)\s*(\([^)]*\))?")
_NULL_POINTER = re.compile(r"\b(p_\w+|port|node|sw)=0x0[,)]")
_OPENSM_SYMBOL = re.compile(r"\b_*(?:osm|cl)_\w+|umad_receiver|opensm")
_ABORT_FUNCTION = re.compile(
    r"_*(?:GI_+)?(?:raise|abort|assert_fail\w*|pthread_kill\w*|libc_message|malloc_printerr)|<signal"
)
_BLOCKING_FUNCTION = re.compile(r".*(?:_wait|timedwait|poll|sleep|select|futex|read$)")

# Keyed by a substring of a function name. The innermost matching frame is used.
_ACTIVITIES = {
    "send_err_cb": "in its send-error callback",
    "match_notice": "while it matched a trap to a subscriber",
    "report_notice": "while it reported a trap to subscribers",
    "trap_rcv": "while it handled a trap",
    "mcmr_rcv": "while it handled a multicast join or leave",
    "pr_rcv": "while it answered a PathRecord query",
    "mcast_mgr": "while it routed multicast",
    "ucast": "while it computed routes",
    "drop_mgr": "while it removed a lost node",
    "lid_mgr": "while it assigned LIDs",
    "perfmgr": "in the PerfMgr",
    "ni_rcv": "during discovery",
    "pi_rcv": "during discovery",
    "si_rcv": "during discovery",
    "umad_receiver": "while it received a MAD",
    "destroy": "while it shut down",
}


def parse_backtrace(text: str, has_signal: bool) -> Rule | None:
    """Return the rule for the backtrace, or None if it is of another program or of a blocked thread."""
    frames = _FRAME.findall(text)
    abort_indexes = [index for index, (_, function, _) in enumerate(frames) if _ABORT_FUNCTION.fullmatch(function)]
    frames = [frame for frame in frames[abort_indexes[-1] + 1 if abort_indexes else 0 :] if frame[1] != "??"]
    if not frames or not _OPENSM_SYMBOL.search(text) or (not abort_indexes and _BLOCKING_FUNCTION.match(frames[0][1])):
        return None
    _, function, arguments = frames[0]
    activity = next(
        (phrase for _, name, _ in frames for substring, phrase in _ACTIVITIES.items() if substring in name), ""
    )
    null_pointers = [
        f"a null {'port' if 'port' in name or 'physp' in name else 'pointer'} ({name})"
        for name in _NULL_POINTER.findall(arguments)
    ]
    description = f"{activity}, at {function}" if activity else f"in {function}"
    description += f", on {' and '.join(null_pointers)}" if null_pointers else ""
    return _build_rule(description, bool(null_pointers), bool(abort_indexes or has_signal or null_pointers))


@cache
def _build_rule(description: str, has_null_pointer: bool, crashed: bool) -> Rule:
    if not crashed:
        cause = "The backtrace shows no signal. It may be of a crash, a hang, or a busy thread"
        advice = "If the SM hangs, take another backtrace and compare the frames"
        return Rule("backtrace", None, WARNING, f"The SM was stopped {description}", cause, advice, is_conclusive=False)
    cause = "A bug in the SM" + (
        ": a lookup returned NULL, and the result was dereferenced"
        if has_null_pointer
        else ". If it logged an error just before, that is the likely trigger"
    )
    advice = "Upgrade OpenSM, and run a standby SM. If the latest version also crashes, report this backtrace"
    return Rule("crash", None, ERROR, f"The SM crashed {description}", cause, advice, is_conclusive=has_null_pointer)
