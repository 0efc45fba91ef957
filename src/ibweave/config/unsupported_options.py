"""The opensm.conf keys that ibweave recognizes but does not support, and its behavior instead."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from ibweave.config.nvidia_options import NVIDIA_FEATURES, NvidiaFeature
from ibweave.config.value_parsers import NULL


class SupportStatus(StrEnum):
    IGNORED = "ignored"  # accepted without a warning
    UNSUPPORTED = "unsupported"  # warned about at startup, unless it has its default value
    NVIDIA = "NVIDIA's"  # likewise


@dataclass(frozen=True)
class UnsupportedKey:
    status: SupportStatus
    explanation: str
    # The values that request no behavior, in lower case and decimal. None: every value.
    no_op_values: tuple[str, ...] | None = None
    is_security_feature: bool = False  # if true, a value outside no_op_values aborts startup


def _define_ignored(names: str, explanation: str) -> dict[str, UnsupportedKey]:
    return dict.fromkeys(names.split(), UnsupportedKey(SupportStatus.IGNORED, explanation))


def _define_unsupported(names: str, defaults: str, explanation: str) -> dict[str, UnsupportedKey]:
    return dict.fromkeys(names.split(), UnsupportedKey(SupportStatus.UNSUPPORTED, explanation, tuple(defaults.split())))


def _define_nvidia(feature: NvidiaFeature) -> Iterator[tuple[str, UnsupportedKey]]:
    for word in feature.keys.split():
        name, _, values = word.partition("=")
        no_op_values = tuple(values.split("|")) if values else None
        is_security_feature = feature.is_security_feature and bool(values)
        yield name, UnsupportedKey(SupportStatus.NVIDIA, feature.explanation, no_op_values, is_security_feature)


UNSUPPORTED_KEYS = {
    **_define_ignored("use_ucast_cache", "routes are always repaired, not recomputed"),
    **_define_ignored("connect_roots max_reverse_hops nue_include_switches", "every port is routed to every other"),
    **_define_ignored(
        "port_profile_switch_nodes avoid_throttled_links quasi_ftree_indexing do_mesh_analysis port_shifting"
        " scatter_ports guid_routing_order_no_scatter",
        "these tune OpenSM's own route balancing",
    ),
    **_define_ignored("max_wire_smps2 max_smps_timeout", "max_wire_smps alone limits the SMPs in flight"),
    **_define_ignored("single_thread max_msg_fifo_timeout", "the SA never waits for a sweep"),
    **_define_ignored("suppress_sl2vl_mad_status_errors", "a rejected SL2VL Set is always logged"),
    **_define_ignored("fsync_high_avail_files force_log_flush", "state is always synced, and the log always flushed"),
    **_define_ignored("exit_on_fatal", "a fabric fault is logged, and the SM continues"),
    **_define_ignored("consolidate_ipv6_snm_req", "IPv6 solicited-node groups always share MLIDs"),
    **_define_ignored("per_module_logging_file", "log_flags applies to the whole SM"),
    **_define_ignored("console_port", "there is no console"),
    **_define_ignored(
        "perfmgr_redir perfmgr_max_outstanding_queries perfmgr_rm_nodes perfmgr_log_errors perfmgr_query_cpi"
        " perfmgr_xmit_wait_log perfmgr_xmit_wait_threshold",
        "these tune OpenSM's own PerfMgr",
    ),
    **_define_unsupported("fdr10", "1 255", "FDR10 settings are left unchanged, and such links are reported as QDR"),
    **_define_unsupported("lid_matrix_dump_file", NULL, "hop counts are computed from the topology"),
    **_define_unsupported("babbling_port_policy", "false", "a port that floods traps stays enabled"),
    **_define_unsupported("enable_quirks", "false", "paths to Tavor HCAs get the actual MTU, not 1024"),
    **_define_unsupported("console", "off", "there is no console; use `ibweave status`"),
    **_define_unsupported("event_plugin_name event_plugin_options", NULL, "plugins are not loaded; use log_json_file"),
    **_define_unsupported("event_db_dump_file", NULL, "counters are served as metrics, not dumped"),
    **_define_unsupported("prefix_routes_file", NULL, "paths to other subnets are not served"),
    **{name: key for feature in NVIDIA_FEATURES for name, key in _define_nvidia(feature)},
}

# The flags of these keys, each with the value that it sets, or None if it takes an argument.
UNSUPPORTED_FLAGS = {
    "use_ucast_cache": ("-A --ucast_cache", "TRUE"),
    "connect_roots": ("-z --connect_roots", "TRUE"),
    "max_reverse_hops": ("-H --max_reverse_hops", None),
    "do_mesh_analysis": ("--do_mesh_analysis", "TRUE"),
    "port_shifting": ("--port-shifting", "TRUE"),
    "scatter_ports": ("--scatter-ports", None),
    "guid_routing_order_no_scatter": ("--guid_routing_order_no_scatter", "TRUE"),
    "exit_on_fatal": ("-y --stay_on_fatal", "FALSE"),
    "consolidate_ipv6_snm_req": ("--consolidate_ipv6_snm_req", "TRUE"),
    "console": ("-q --console", None),
    "console_port": ("-C --console-port", None),
    "lid_matrix_dump_file": ("-M --lid_matrix_file", None),
    "prefix_routes_file": ("--prefix_routes_file", None),
}
