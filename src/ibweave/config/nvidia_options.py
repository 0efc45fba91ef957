"""The opensm.conf keys of NVIDIA's SM that ibweave does not support, by feature.

NVIDIA's SM writes every key into its file. So each key lists the values that request nothing of ibweave, which are
usually the vendor's default, and a feature draws a warning only if one of its keys has another value.
"""

from typing import NamedTuple


class NvidiaFeature(NamedTuple):
    explanation: str  # what happens without the feature
    # KEY=VALUE|VALUE..., in lower case and decimal. A bare KEY only tunes the feature, so it may have any value.
    keys: str
    is_security_feature: bool = False  # if true, a request for the feature aborts startup


ADAPTIVE_ROUTING = "routes are static: there is no adaptive routing, hash-based forwarding or SHIELD"

NVIDIA_FEATURES = (
    NvidiaFeature("all ports would share one M_Key", "m_key_per_port=false", is_security_feature=True),
    NvidiaFeature("keys would never be renewed", "periodic_key_update=0", is_security_feature=True),
    NvidiaFeature(
        "these keys would not be set",
        "vs_key_enable=0|1 cc_key_enable=0|1 n2n_key_enable=0|1 key_mgr_seed vs_key_lease_period vs_key_ci_protect_bits"
        " vs_max_outstanding_mads cc_key_lease_period cc_key_protect_bit n2n_key_lease_period n2n_key_protect_bit"
        " n2n_max_outstanding_mads",
        is_security_feature=True,
    ),
    NvidiaFeature(
        "untrusted hosts could make more kinds of SA request",
        "sa_enhanced_trust_model=false sa_etm_allow_untrusted_proxy_requests sa_etm_allow_untrusted_guidinfo_rec"
        " sa_etm_allow_guidinfo_rec_by_vf sa_etm_max_num_mcgs sa_etm_max_num_srvcs sa_etm_max_num_event_subs",
        is_security_feature=True,
    ),
    NvidiaFeature(
        "service names would not be bound to ServiceKeys", "service_name2key_map_file=(null)", is_security_feature=True
    ),
    NvidiaFeature(
        "links outside the planned topology would come up",
        "topo_config_enabled=false topo_config_file",
        is_security_feature=True,
    ),
    NvidiaFeature(
        "tenants would share routes", "tenants_policy_enabled=false tenants_policy_file", is_security_feature=True
    ),
    NvidiaFeature("the source GID of an SA request is not checked", "sa_check_sgid_spoofing=false"),
    NvidiaFeature(
        "the SA applies its own limits",
        "sa_rate_threshold=0 max_sa_reports_queued max_sa_reports_on_wire max_msg_fifo_len reports=1|2"
        " drop_subscr_on_report_fail load_inform_info_from_sadb sa_pr_full_world_queries_allowed"
        " enable_queries_during_routing",
    ),
    NvidiaFeature(  # the routing engine's name selects it
        ADAPTIVE_ROUTING,
        "adv_routing_engine=auto|none ar_mode=0|3 ar_sl_mask=0|65535 shield_mode=0|3 hbf_sl_mask=0|65535"
        " ar_tree_asymmetric_flow ar_transport_mask enable_ar_by_device_cap enable_ar_group_copy cache_ar_group_id"
        " adaptive_timeout_sl_mask"
        " hbf_hash_type hbf_seed_type hbf_seed hbf_hash_fields hbf_weights pfrn_sl pfrn_mask_clear_timeout"
        " pfrn_mask_force_clear_timeout dump_ar",
    ),
    NvidiaFeature(
        "virtual ports are not brought up; alias GUIDs work",
        "virt_enabled=0|1 virt_max_ports_in_process virt_default_hop_limit enable_virt_rec_ext virt_dump_file",
    ),
    NvidiaFeature("SHARP is not enabled on switches", "sharp_enabled=0|1"),
    NvidiaFeature(
        "only the cc_* keys apply", "mlnx_congestion_control=0|1 congestion_control_policy_file ppcc_algo_dir"
    ),
    NvidiaFeature(
        "ports get no bandwidth limits", "enhanced_qos_policy_file=(null) enhanced_qos_vport0_unlimit_default_rl"
    ),
    NvidiaFeature(
        "max_op_vls applies to all ports, and each link gets its largest MTU",
        "max_op_vls_ca=0 max_op_vls_sw=0 max_op_vls_rtr=0 max_neighbor_mtu=0 enable_vl_packing"
        " use_optimized_port_mask_slvl",
    ),
    NvidiaFeature(
        "XDR and vendor link settings are left unchanged, and no port is reset to apply a setting",
        "force_link_speed_ext2=0|7 support_mepi_speeds mepi_enabled_speeds=1 support_mlnx_enhanced_link=false"
        " mlnx_enhanced_link_enable allow_sm_port_reset port_speed_change_action=no_reset"
        " port_ext_speed_change_action=no_reset port_ext_speed2_change_action=no_reset"
        " port_mepi_speed_change_action=no_reset port_mtu_change_action port_vl_change_action"
        " port_ame_bit_change_action",
    ),
    NvidiaFeature(
        "vendor device settings are left unchanged",
        "device_configuration_file=(null) fast_recovery_enabled=0|1 fast_recovery_conf_file suppress_mc_pkey_traps"
        " additional_gi_supporting_devices additional_mepi_force_devices disable_default_gi_support",
    ),
    NvidiaFeature("port groups are not resolved; list GUIDs instead", "pgrp_policy_file=(null)"),
    NvidiaFeature(
        "one engine routes the whole subnet, without these parameters",
        "topo_policy_file=(null) rch_policy_file=(null) max_topologies_per_sw auto_join_hca_wo_topo"
        " held_back_sw_file=(null) pqft_structure=(null) dfp_max_cas_on_spine dfp_down_up_turns_mode max_cas_on_spine"
        " updn_lid_tracking_mode=false updn_lid_tracking_converge_routes updn_lid_tracking_prefer_total_routes"
        " use_scatter_for_switch_lid offsweep_balancing_enabled offsweep_balancing_window calculate_missing_routes"
        " find_roots_color_algorithm dfp_find_roots_color_algorithm improved_lmc_path_distribution"
        " dor_hyper_cube_mode=false routing_flags=0",
    ),
    NvidiaFeature(
        "the SM chooses multicast roots and MLIDs, and a group gets the parameters that its creator requests",
        "mc_primary_root_guid=0 mc_secondary_root_guid=0 mc_roots_file=(null) multicast_optimization"
        " enable_inc_mc_routing get_mft_tables default_mcg_mtu=0 default_mcg_rate=0 override_create_mcg_sl=255"
        " consolidate_ipv4_mask=4294967295",
    ),
    NvidiaFeature(
        "the SM controls its own concurrency, sweeps and retries",
        "routing_threads_num max_threads_per_core smp_threads gmp_threads gmp_traps_threads_num"
        " max_wire_smps_per_device max_seq_redisc max_alt_dr_path_retries mepi_cache_enabled validate_smps"
        " force_heavy_sweep_window=-1 sweep_every_hup_signal client_rereg_mode=1|2 standalone=1",
    ),
    NvidiaFeature(
        "sm_priority alone determines the master, which runs on one port",
        "master_sm_priority=15 master_sm_lid=0 enable_sm_port_failover=false",
    ),
    NvidiaFeature(
        "alias GUIDs are assigned and reported as in OpenSM",
        "sm_assign_guid_func=uniq_count rereg_on_guid_migr=false aguid_inout_notice=false aguid_default_hop_limit=1",
    ),
    NvidiaFeature(
        "routers are treated as HCAs",
        "rtr_lmc=0 lids_per_rtr=0 rtr_aguid_enable=0 rtr_pr_flow_label rtr_pr_tclass rtr_pr_sl rtr_pr_mtu rtr_pr_rate"
        " router_policy_enabled=false router_policy_file rtr_selection_function rtr_selection_seed"
        " rtr_selection_algo_parameters",
    ),
    NvidiaFeature(
        "ibweave evaluates link health with its own thresholds",
        "hm_unhealthy_ports_checks hm_ports_health_policy_file=(null) hm_sw_manual_action hm_ca_manual_action"
        " hm_num_reboots hm_reboots_period_secs hm_num_no_resp_sweeps hm_num_no_resp_sweeps_window hm_num_traps"
        " hm_num_traps_period_secs hm_num_set_err_sweeps hm_num_set_err_sweeps_window hm_num_flapping_sweeps"
        " hm_num_flapping_sweeps_window hm_num_illegal "
        + " ".join(
            f"hm_{node_type}_{condition}_action=report|ignore"
            for condition in ("reboot", "unresponsive", "noisy", "seterr", "flapping", "illegal")
            for node_type in ("sw", "ca")
        ),
    ),
    NvidiaFeature(
        "only OpenSM's dump files and the log are written, and plugins are not loaded",
        "sm_db_dump sa_db_dump_file=(null) enable_subnet_lst=false subnet_lst_file ftree_ca_order_dump_file"
        " osm_stats_interval osm_stats_dump_limit osm_stats_dump_per_sm_port osm_perflog_dump_limit"
        " enable_performance_logging activity_report_subjects=none syslog_log_flags=0"
        " verbose_bypass_policy_file enable_crashd plugin_name=(null)",
    ),
)
