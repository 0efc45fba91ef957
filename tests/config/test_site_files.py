"""Configurations as sites have them. The inputs are model-written look-alikes."""

import pytest
from click.testing import CliRunner

from ibweave.cli import main
from ibweave.config import loader
from ibweave.config.error_codes import SUSPICIOUS_SETTING, UNKNOWN_KEY, UNSUPPORTED_KEY
from ibweave.config.loader import load_configuration
from ibweave.config.options import Options
from ibweave.config.partitions import Membership, parse_partitions
from ibweave.util.errors import FileError

LINES_THAT_OPENSM_IGNORES = ["lmc=2", "sm_sl = 3", "SM_PRIORITY 9", "qos true", "reassign_lids True"]


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "SEARCH_DIRECTORIES", (tmp_path,))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def load_files(tmp_path):
    def load(opensm_conf, previous=None, **files):
        for name, text in {"opensm.conf": opensm_conf, **files}.items():
            (tmp_path / name).write_text(text)
        return load_configuration(tmp_path / "opensm.conf", {}, previous)

    return load


def test_nvidia_defaults_draw_no_warning(load_files):
    config, warnings = load_files(
        "sm_priority 7\nmaster_sm_priority 7\nmax_rate_enum 63\nfdr10 255\nsm_db_dump TRUE\nsa_db_dump_file (null)\n"
        "max_op_vls_ca 0\nadv_routing_engine auto\nforce_heavy_sweep_window -1\nforce_link_speed_ext2 7\n"
        "sm_assign_guid_func uniq_count\nconsolidate_ipv4_mask 0xFFFFFFFF\nhm_sw_noisy_action report\nsmp_threads 8\n"
    )
    assert (config.options.max_rate_enum, warnings) == (63, ())


def test_each_nvidia_feature_in_use_draws_one_warning(load_files):
    _, warnings = load_files("max_op_vls_ca 1\nmax_op_vls_sw 2\nsharp_enabled 2\nmax_op_vls_rtr 0\n")
    assert [warning.code for warning in warnings] == [UNSUPPORTED_KEY] * 2
    assert "max_op_vls_ca, max_op_vls_sw (" in warnings[0].text


@pytest.mark.parametrize("line", [*LINES_THAT_OPENSM_IGNORES, "routing_engine FTREE"])
def test_line_that_opensm_does_not_apply_has_no_effect(load_files, line):
    config, [warning] = load_files(f"sweep_interval 10\n{line}\n")
    assert config.options == load_files("sweep_interval 10\n").config.options
    assert warning.code == UNKNOWN_KEY
    assert "opensm.conf:2:" in warning.text


def test_opensm_leaves_those_keys_at_their_defaults(reference_tools, tmp_path):
    (tmp_path / "site.conf").write_text("\n".join(LINES_THAT_OPENSM_IGNORES) + "\nsweep_interval 7\n")
    reference_tools.run("opensm", "-F", tmp_path / "site.conf", "-c", tmp_path / "opensm.conf")
    options = load_configuration(tmp_path / "opensm.conf", {}).config.options
    assert options.sweep_interval == 7
    for name in ("lmc", "sm_sl", "sm_priority", "qos", "reassign_lids"):
        assert getattr(options, name) == getattr(Options(), name)


@pytest.mark.parametrize(
    "line", ["m_key=0x1234", "M_KEY 0x1234", "part_enforce OFF", "no_partition_enforcement true", "sm_key = 0x1234"]
)
def test_security_line_that_opensm_does_not_apply_is_an_error(load_files, line):
    with pytest.raises(FileError) as caught:
        load_files(line)
    assert caught.value.line == 1
    assert "0x1234" not in str(caught.value)


def test_partition_keyword_in_another_case_grants_no_more_than_in_opensm():
    partitions = parse_partitions("a=0x10, IPoIB, defmember=FULL : 0x11, 0x12=Full ;", "p")
    [rule] = partitions.rules
    assert {member.membership for member in rule.members} == {Membership.LIMITED}
    assert not rule.groups
    assert len(partitions.warnings) == 2
    with pytest.raises(FileError):
        parse_partitions("a=0x10 : all=full ;", "p")


def test_all_vcas_admits_no_physical_port():
    partitions = parse_partitions("guests=0x0031, ipoib, defmember=full : ALL_VCAS ;", "p")
    assert [rule.members for rule in partitions.rules] == [()]
    assert [warning.code for warning in partitions.warnings] == [UNSUPPORTED_KEY]


@pytest.mark.parametrize("rule", ["a=1 : ALL_VCA ;", "a=1 : ALL_CA ;", "a=1 : AL ;", "a=1 : 0x12=fulll ;"])
def test_no_suggestion_widens_a_partition(rule):
    with pytest.raises(FileError) as caught:
        parse_partitions(rule, "p")
    assert "meant" not in caught.value.remedy


@pytest.mark.parametrize(
    ("line", "unsafe_word"), [("partition_enforcement TRUE", "no_partition_enforcement"), ("part_enforce of", "'off'")]
)
def test_no_suggestion_disables_enforcement(load_files, line, unsafe_word):
    with pytest.raises(FileError) as caught:
        load_files(line)
    assert unsafe_word not in caught.value.remedy


def test_malformed_line_of_a_node_name_map_is_skipped(load_files):
    config, [warning] = load_files("node_name_map_name names", names='<guid> "<name>"\n0x12 "leaf one"\n')
    assert config.names == {0x12: "leaf one"}
    assert warning.code == SUSPICIOUS_SETTING
    assert "names:1:" in warning.text


def test_missing_node_name_map_stops_neither_a_start_nor_a_reload(load_files, tmp_path):
    config, [warning] = load_files("node_name_map_name names")
    assert (config.names, warning.code) == ({}, SUSPICIOUS_SETTING)
    config, _ = load_files("node_name_map_name names", config, names="0x12 leaf")
    (tmp_path / "names").unlink()
    config, [warning] = load_files("node_name_map_name names\nsm_priority 3", config)
    assert (config.names, config.options.sm_priority, warning.code) == ({0x12: "leaf"}, 3, SUSPICIOUS_SETTING)


def test_port_group_in_a_routing_file_is_named_and_skipped(load_files):
    opensm_conf = "root_guid_file roots\npgrp_policy_file groups"
    groups = "port-group\nname: top_tier\nport-regexp: spine.*\nend-port-group\n"
    config, warnings = load_files(opensm_conf, roots="top_tier\n0x12", groups=groups)
    assert config.routing.roots == (0x12,)
    assert [warning.code for warning in warnings if "roots:1: 'top_tier'" in warning.text] == [UNSUPPORTED_KEY]
    with pytest.raises(FileError):
        load_files(opensm_conf, roots="other_tier")


def test_invalid_value_of_a_repeated_flag_is_reported():
    result = CliRunner().invoke(main, ["check", "-p", "tenants.conf", "--priority", "3"])
    assert result.exit_code == 2
    assert "'tenants.conf'" in result.output
    assert "-P" in result.output
