"""The opensm.conf keys that ibweave supports.

The file parser, the flags, `-c`, reloads, fingerprints and the manual are all derived from this table. To add a key,
add a line. `unsupported_options` lists the keys that are recognized but not supported.
"""

# ruff: noqa: RUF009 (each call in the class makes a dataclass field)

from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from ibweave.config.store_settings import KEY_PREFIX, STORE
from ibweave.config.value_parsers import (
    ARBITRATION,
    BOOLEAN,
    COUNT,
    DELAY,
    DELAYS,
    ENGINE_LIST,
    GUID,
    GUIDS,
    HIGH_LIMIT,
    PATH,
    SL_TO_VL,
    TEXT,
    Pairs,
    Syntax,
    define_choice,
    define_encoded,
    define_hex,
    define_integer,
    define_per_sl,
)
from ibweave.wire.smp import SL_COUNT


@dataclass(frozen=True)
class KeySpec:
    default: Any
    syntax: Syntax
    summary: str
    flags: str = ""  # space-separated
    flag_sets: bool = True  # the value that the flag of a TRUE|FALSE key sets
    topic: str = ""  # the fingerprint that covers the key, if all SMs of a subnet must agree on it
    restart: bool = False  # a reload cannot change it
    secret: bool = False
    new: bool = False  # not in the opensm.conf of OpenSM 3.3.23


def _define_key(default: Any, syntax: Syntax, summary: str, flags: str = "", **attributes: Any) -> Any:
    key = KeySpec(default, syntax, summary, flags, **attributes)
    return field(default=default, repr=not key.secret, metadata={"key": key})


_define_restart_key = partial(_define_key, restart=True)
_define_store_key = partial(_define_restart_key, new=True)
_define_address_key = partial(_define_key, topic="addresses")
_define_security_key = partial(_define_key, topic="keys")
_define_link_key = partial(_define_key, topic="links")
_define_partition_key = partial(_define_key, topic="partitions")
_define_routing_key = partial(_define_key, topic="routing")
_define_routing_file = partial(_define_key, None, PATH)
_define_qos_key = partial(_define_key, topic="qos")
_define_max_vls = partial(_define_qos_key, 0, define_integer(15))
_define_high_limit = partial(_define_qos_key, -1, HIGH_LIMIT)
_define_vlarb = partial(_define_qos_key, (), ARBITRATION)
_define_sl2vl = partial(_define_qos_key, (), SL_TO_VL)
_define_cc_key = partial(_define_key, topic="congestion")
_define_cc_per_sl = partial(_define_cc_key, (0,) * SL_COUNT)

_ETC = Path("/etc/opensm")
_POSITIVE = define_integer(0x7FFF_FFFF, minimum=1)
_TIME_CODE = define_integer(31)


@dataclass(frozen=True)
class Options:
    guid: int = _define_restart_key(0, GUID, "The GUID of the local port; 0 selects one", "-g --guid")
    subnet_prefix: int = _define_address_key(
        0xFE80 << 48, GUID, "The upper 64 bits of every GID", "--subnet_prefix", restart=True
    )
    lmc: int = _define_address_key(0, define_integer(7), "Assign 2^N LIDs to each HCA port", "-l --lmc", restart=True)
    lmc_esp0: bool = _define_address_key(False, BOOLEAN, "Apply lmc to enhanced switch port 0 too", restart=True)
    reassign_lids: bool = _define_key(False, BOOLEAN, "Reassign all LIDs at startup", "-r --reassign_lids")
    honor_guid2lid_file: bool = _define_key(False, BOOLEAN, "On takeover, prefer the saved LIDs", "-x --honor_guid2lid")
    sm_assigned_guid: int = _define_address_key(0, define_hex(8), "The byte that marks SM-assigned alias GUIDs")

    m_key: int = _define_security_key(0, GUID, "The M_Key that protects each port's configuration", secret=True)
    m_key_lease_period: int = _define_security_key(
        0, define_integer(0xFFFF), "M_KeyLeasePeriod in seconds; 0 never expires"
    )
    m_key_protection_level: int = _define_security_key(
        0, define_integer(3), "0 protects Sets, 1 also hides the M_Key, 2 and 3 protect Gets"
    )
    m_key_lookup: bool = _define_restart_key(True, BOOLEAN, "Try the M_Keys saved in guid2mkey")
    sm_key: int = _define_security_key(1, GUID, "The SM_Key that authenticates other SMs", "-k --smkey", secret=True)
    sa_key: int = _define_security_key(1, GUID, "The key of trusted SA clients", secret=True)
    allowed_sm_guids: tuple[int, ...] = _define_key(
        (), GUIDS, "If set, the port GUIDs of the only SMs to accept", new=True
    )

    sm_sl: int = _define_link_key(0, define_integer(15), "The SL on which hosts reach the SM and SA", "--sm_sl")
    packet_life_time: int = _define_link_key(
        0x12, _TIME_CODE, "Packet lifetime in a switch, 4.096 us * 2^N; 20 for no limit"
    )
    head_of_queue_lifetime: int = _define_link_key(0x12, _TIME_CODE, "HOQLife, 4.096 us * 2^N; 20 for no limit")
    leaf_head_of_queue_lifetime: int = _define_link_key(0x10, _TIME_CODE, "HOQLife on switch ports linked to HCAs")
    vl_stall_count: int = _define_link_key(7, define_integer(7), "Consecutive discards that stall a VL")
    leaf_vl_stall_count: int = _define_link_key(7, define_integer(7), "VLStallCount on switch ports linked to HCAs")
    max_op_vls: int = _define_link_key(
        5, define_integer(15, minimum=1), "Maximum OperationalVLs: 1 to 5 mean 1, 2, 4, 8 and 15"
    )
    force_link_speed: int = _define_link_key(15, define_encoded(7, 15), "LinkSpeedEnabled; 0 leaves it, 15 allows all")
    force_link_speed_ext: int = _define_link_key(
        31, define_encoded(15, 30, 31), "LinkSpeedExtEnabled; 0 leaves it, 30 none, 31 all"
    )
    force_link_width: int = _define_link_key(
        255, define_encoded(31, 255), "LinkWidthEnabled; 0 leaves it, 255 allows all"
    )
    subnet_timeout: int = _define_link_key(18, _TIME_CODE, "Maximum propagation delay in the subnet, 4.096 us * 2^N")
    local_phy_errors_threshold: int = _define_link_key(8, define_integer(15), "Physical errors that raise trap 129")
    overrun_errors_threshold: int = _define_link_key(8, define_integer(15), "Buffer overruns that raise trap 130")
    use_mfttop: bool = _define_key(True, BOOLEAN, "Set MulticastFDBTop on switches that support it")

    partition_config_file: Path | None = _define_key(
        _ETC / "partitions.conf", PATH, "The partition file", "-P --Pconfig"
    )
    part_enforce: str = _define_partition_key(
        "both",
        define_choice("both", "in", "out", "off"),
        "The directions in which switch ports enforce P_Keys",
        "-Z --part_enforce",
    )
    no_partition_enforcement: bool = _define_key(
        False, BOOLEAN, "Equivalent to part_enforce off", "-N --no_part_enforce"
    )
    allow_both_pkeys: bool = _define_partition_key(
        False, BOOLEAN, "Let a port be a full and a limited member at once", "-W --allow_both_pkeys", restart=True
    )
    keep_pkey_indexes: bool = _define_key(True, BOOLEAN, "Preserve each P_Key's index in a port's P_Key table")

    sweep_interval: int = _define_key(10, COUNT, "Seconds between sweeps; 0 for none", "-s --sweep")
    force_heavy_sweep: bool = _define_key(False, BOOLEAN, "Read the whole fabric at every sweep")
    sweep_on_trap: bool = _define_key(True, BOOLEAN, "Sweep as soon as a device reports a change")

    routing_engine: tuple[str, ...] = _define_routing_key(
        (), ENGINE_LIST, "Routing engines to try before auto", "-R --routing_engine"
    )
    allow_credit_loops: bool = _define_routing_key(
        False, BOOLEAN, "Accept a named engine's routes even if they can deadlock", "--allow_credit_loops", new=True
    )
    rebalance_routes: bool = _define_key(
        True, BOOLEAN, "Converge to the quality of fresh routes once the topology is stable", new=True
    )
    lash_start_vl: int = _define_routing_key(0, define_integer(15), "The first VL that lash uses", "--lash_start_vl")
    nue_max_num_vls: int = _define_routing_key(
        1, define_integer(15), "Maximum VL count for nue; 0 for all", "--nue_max_num_vls"
    )
    root_guid_file: Path | None = _define_routing_file("The root switches", "-a --root_guid_file")
    cn_guid_file: Path | None = _define_routing_file("The compute nodes' ports", "-u --cn_guid_file")
    io_guid_file: Path | None = _define_routing_file("The I/O nodes' ports", "-G --io_guid_file")
    ids_guid_file: Path | None = _define_routing_file("IDs that order switches of equal rank", "-m --ids_guid_file")
    guid_routing_order_file: Path | None = _define_routing_file(
        "The ports to route first", "-X --guid_routing_order_file"
    )
    port_search_ordering_file: Path | None = _define_routing_file(
        "The order in which to try each switch's ports", "-O --port_search_ordering_file --dimn_ports_file"
    )
    hop_weights_file: Path | None = _define_routing_file("The hop cost of each egress port", "-w --hop_weights_file")
    port_prof_ignore_file: Path | None = _define_routing_file("Ports whose load is not balanced", "-i --ignore_guids")
    lfts_file: Path | None = _define_routing_file("The LFTs for the file engine", "-U --lfts_file")
    torus_config: Path | None = _define_key(
        _ETC / "torus-2QoS.conf", PATH, "The topology file for torus-2QoS", "--torus_config"
    )

    sm_priority: int = _define_key(
        0, define_integer(15), "The SM with the highest priority becomes master", "-p --priority"
    )
    ignore_other_sm: bool = _define_key(False, BOOLEAN, "Act as master regardless of other SMs")
    sminfo_polling_timeout: int = _define_key(10_000, _POSITIVE, "Milliseconds between a standby's polls of the master")
    polling_retry_number: int = _define_key(4, COUNT, "Timed-out polls before a standby takes over")

    store: tuple[str, ...] = _define_store_key(
        (), STORE, "The store for tenants and drains, such as etcd://HOST:PORT", "--store"
    )
    store_prefix: str = _define_store_key(
        "/ibweave/default", KEY_PREFIX, "This subnet's key prefix in etcd", "--store_prefix"
    )
    store_ca_file: Path | None = _define_store_key(
        None, PATH, "The CA of etcd's certificates; enables TLS", "--store_ca_file"
    )
    store_cert_file: Path | None = _define_store_key(None, PATH, "The client certificate for etcd", "--store_cert_file")
    store_key_file: Path | None = _define_store_key(
        None, PATH, "The private key of store_cert_file", "--store_key_file"
    )
    sm_inactive: bool = _define_restart_key(False, BOOLEAN, "Start in the NOT-ACTIVE state", "-I --inactive")

    max_wire_smps: int = _define_restart_key(
        32, COUNT, "Maximum outstanding SMPs; 0 for the kernel's receive queue size", "-n --maxsmps"
    )
    transaction_timeout: int = _define_restart_key(200, _POSITIVE, "Response timeout in milliseconds", "-t --timeout")
    transaction_retries: int = _define_restart_key(3, COUNT, "Retransmissions after a timeout", "--retries")
    long_transaction_timeout: int = _define_restart_key(
        500, COUNT, "Timeout in milliseconds for a multi-port SL2VL Set"
    )

    sa_db_file: Path | None = _define_restart_key(
        None, PATH, "Groups, services and subscriptions to restore", "-S --sadb_file"
    )
    sa_db_dump: bool = _define_key(False, BOOLEAN, "Keep opensm-sa.dump up to date")
    drop_event_subscriptions: bool = _define_key(False, BOOLEAN, "Delete the subscriptions of a removed port")
    ipoib_mcgroup_creation_validation: bool = _define_key(
        True, BOOLEAN, "New IP groups must match their broadcast group"
    )
    mcgroup_join_validation: bool = _define_key(True, BOOLEAN, "A join must match its group's parameters")
    use_original_extended_sa_rates_only: bool = _define_key(
        False, BOOLEAN, "Return no rate code above 18, for old hosts"
    )
    max_rate_enum: int = _define_key(
        255, define_encoded(63, 255, minimum=2), "Maximum rate code in PathRecords; 63 or 255 for no limit", new=True
    )
    no_clients_rereg: bool = _define_key(False, BOOLEAN, "Set ClientReregister only if sa_db_file cannot be restored")
    disable_multicast: bool = _define_key(False, BOOLEAN, "Disable multicast joins and routing")

    perfmgr: bool = _define_restart_key(True, BOOLEAN, "Run the PerfMgr, which polls port counters", "--perfmgr")
    perfmgr_sweep_time_s: int = _define_key(
        180,
        define_integer(0xFFFF, 1),
        "Seconds between counter polls; 180 scales with fabric size",
        "--perfmgr_sweep_time_s",
    )
    perfmgr_ignore_cas: bool = _define_key(False, BOOLEAN, "Poll the counters of switches only")

    once: bool = _define_restart_key(False, BOOLEAN, "Bring the subnet up, then exit", "-o --once", new=True)
    daemon: bool = _define_restart_key(False, BOOLEAN, "Run in the background", "-B --daemon")
    pidfile: Path | None = _define_restart_key(None, PATH, "The file for the process ID", "-J --pidfile", new=True)
    node_name_map_name: Path | None = _define_key(None, PATH, "The file of node names by GUID")
    cabling_plan_file: Path | None = _define_key(
        None, PATH, "The cabling plan, as CSV or xlsx, for miswiring alarms", "--cabling_plan_file", new=True
    )
    log_flags: int = _define_key(
        0x03, define_hex(8), "Log mask: 1 errors, 2 events, 4 detail, 0x20 frames, 0x40 dumps", "-D --D"
    )
    log_file: Path | None = _define_restart_key(
        Path("/var/log/opensm.log"), PATH, "The log file, or stdout or stderr", "-f --log_file"
    )
    log_max_size: int = _define_restart_key(100, COUNT, "Maximum log size in MB; 0 for no limit", "-L --log_limit")
    accum_log_file: bool = _define_restart_key(
        True, BOOLEAN, "Append to the existing log; the flag truncates it", "-e --erase_log_file", flag_sets=False
    )
    log_prefix: str | None = _define_restart_key(None, TEXT, "A prefix for each log message", "--log_prefix")
    log_json_file: Path | None = _define_restart_key(
        None, PATH, "A second log, in JSON lines", "--log_json_file", new=True
    )
    pcap_file: Path | None = _define_restart_key(
        None, PATH, "A capture of MADs, for Wireshark", "--pcap_file", new=True
    )
    dump_files_dir: Path | None = _define_key(
        Path("/var/log"), PATH, "The directory for dump files", "--dump_files_dir"
    )

    qos: bool = _define_qos_key(
        False, BOOLEAN, "Program SL2VL and VL arbitration, and apply the QoS policy", "-Q --qos"
    )
    use_optimized_slvl: bool = _define_key(
        True, BOOLEAN, "Use multi-port SL2VL Sets on switches that advertise them; OpenSM's default is FALSE"
    )
    qos_policy_file: Path | None = _define_key(_ETC / "qos-policy.conf", PATH, "The QoS policy", "-Y --qos_policy_file")
    qos_max_vls: int = _define_max_vls("Maximum data VL count; 0 for 15")
    qos_high_limit: int = _define_high_limit("VLHighLimit, in units of 4 KB; -1 for 0")
    qos_vlarb_high: Pairs = _define_vlarb("The high-priority VL arbitration table")
    qos_vlarb_low: Pairs = _define_vlarb("The low-priority VL arbitration table")
    qos_sl2vl: tuple[int, ...] = _define_sl2vl("The VL of each SL; 15 drops")
    qos_ca_max_vls: int = _define_max_vls("qos_max_vls for HCAs")
    qos_ca_high_limit: int = _define_high_limit("qos_high_limit for HCAs")
    qos_ca_vlarb_high: Pairs = _define_vlarb("qos_vlarb_high for HCAs")
    qos_ca_vlarb_low: Pairs = _define_vlarb("qos_vlarb_low for HCAs")
    qos_ca_sl2vl: tuple[int, ...] = _define_sl2vl("qos_sl2vl for HCAs")
    qos_sw0_max_vls: int = _define_max_vls("qos_max_vls for switch port 0")
    qos_sw0_high_limit: int = _define_high_limit("qos_high_limit for switch port 0")
    qos_sw0_vlarb_high: Pairs = _define_vlarb("qos_vlarb_high for switch port 0")
    qos_sw0_vlarb_low: Pairs = _define_vlarb("qos_vlarb_low for switch port 0")
    qos_sw0_sl2vl: tuple[int, ...] = _define_sl2vl("qos_sl2vl for switch port 0")
    qos_swe_max_vls: int = _define_max_vls("qos_max_vls for external switch ports")
    qos_swe_high_limit: int = _define_high_limit("qos_high_limit for external switch ports")
    qos_swe_vlarb_high: Pairs = _define_vlarb("qos_vlarb_high for external switch ports")
    qos_swe_vlarb_low: Pairs = _define_vlarb("qos_vlarb_low for external switch ports")
    qos_swe_sl2vl: tuple[int, ...] = _define_sl2vl("qos_sl2vl for external switch ports")
    qos_rtr_max_vls: int = _define_max_vls("qos_max_vls for routers")
    qos_rtr_high_limit: int = _define_high_limit("qos_high_limit for routers")
    qos_rtr_vlarb_high: Pairs = _define_vlarb("qos_vlarb_high for routers")
    qos_rtr_vlarb_low: Pairs = _define_vlarb("qos_vlarb_low for routers")
    qos_rtr_sl2vl: tuple[int, ...] = _define_sl2vl("qos_sl2vl for routers")

    congestion_control: bool = _define_cc_key(False, BOOLEAN, "Program congestion control", "--congestion_control")
    cc_key: int = _define_cc_key(
        0, GUID, "The CC_Key for congestion control MADs", "--cc_key", secret=True, restart=True
    )
    cc_max_outstanding_mads: int = _define_restart_key(500, _POSITIVE, "Maximum outstanding congestion control MADs")
    cc_sw_cong_setting_control_map: int = _define_cc_key(0, define_hex(32), "Bit mask of the valid switch settings")
    cc_sw_cong_setting_victim_mask: int = _define_cc_key(
        0, define_integer((1 << 256) - 1, formatter=hex), "Ports that also mark as congestion victims"
    )
    cc_sw_cong_setting_credit_mask: int = _define_cc_key(
        0, define_integer((1 << 256) - 1, formatter=hex), "Ports that apply credit starvation"
    )
    cc_sw_cong_setting_threshold: int = _define_cc_key(
        0, define_integer(15), "Marking aggressiveness; 0 disables marking"
    )
    cc_sw_cong_setting_packet_size: int = _define_cc_key(
        0, define_integer(255), "The smallest packet to mark, in credits"
    )
    cc_sw_cong_setting_credit_starvation_threshold: int = _define_cc_key(
        0, define_integer(15), "Credit starvation aggressiveness"
    )
    cc_sw_cong_setting_credit_starvation_return_delay: tuple[int, int] = _define_cc_key(
        (0, 0), DELAY, "Credit return delay"
    )
    cc_sw_cong_setting_marking_rate: int = _define_cc_key(0, define_integer(0xFFFF), "Mean packet count between marks")
    cc_ca_cong_setting_port_control: int = _define_cc_key(0, define_hex(16), "HCAs throttle per QP (0) or per SL (1)")
    cc_ca_cong_setting_control_map: int = _define_cc_key(0, define_hex(16), "Bit mask of the SLs to configure")
    cc_ca_cong_setting_ccti_timer: tuple[int, ...] = _define_cc_per_sl(
        define_per_sl(0xFFFF), "Time between CCTI decrements"
    )
    cc_ca_cong_setting_ccti_increase: tuple[int, ...] = _define_cc_per_sl(define_per_sl(255), "CCTI increment per BECN")
    cc_ca_cong_setting_trigger_threshold: tuple[int, ...] = _define_cc_per_sl(
        define_per_sl(255), "The CCTI that triggers a log entry"
    )
    cc_ca_cong_setting_ccti_min: tuple[int, ...] = _define_cc_per_sl(define_per_sl(255), "Minimum CCTI")
    cc_cct: Pairs = _define_cc_key((), DELAYS, "The congestion control table")


KEYS: dict[str, KeySpec] = {attribute.name: attribute.metadata["key"] for attribute in fields(Options)}


def find_changed_keys(old: Options, new: Options) -> list[str]:
    """Return the keys whose values differ: names only, so the result is safe to log.

    `KEYS[name].restart` is true for those that a reload cannot apply.
    """
    return [name for name in KEYS if getattr(old, name) != getattr(new, name)]
