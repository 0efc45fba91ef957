from dataclasses import replace
from pathlib import Path

import pytest

from ibweave.config import loader
from ibweave.config.configuration import Configuration
from ibweave.config.error_codes import NEEDS_RESTART, RELOAD_REJECTED, SUSPICIOUS_SETTING, UNKNOWN_KEY, UNSUPPORTED_KEY
from ibweave.config.loader import load_configuration
from ibweave.config.options import Options, find_changed_keys
from ibweave.config.partitions import parse_partitions
from ibweave.util.errors import FileError

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def config_path(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "SEARCH_DIRECTORIES", (tmp_path,))
    return tmp_path / "opensm.conf"


@pytest.fixture
def load_conf(config_path):
    def load_text(text, previous=None, **flags):
        config_path.write_text(text)
        return load_configuration(None, flags, previous)

    return load_text


def test_flags_override_file_values(load_conf):
    config, warnings = load_conf((SAMPLES / "opensm.conf").read_text(), lmc=1, verbose=2)
    options = config.options
    assert (options.m_key, options.lmc, options.log_flags, warnings) == (0xC0FFEE42, 1, 0x0F, ())
    assert options.routing_engine == ("ftree", "updn", "no_fallback")
    assert options.qos_vlarb_low == ((0, 64), (1, 128))
    assert options.cc_ca_cong_setting_ccti_timer == (150, 0, 0, 75, *[0] * 12)


def test_dependent_keys_are_reconciled(load_conf):
    text = "no_partition_enforcement TRUE\nm_key_protection_level 1\nm_key_lease_period 5\nrouting_engine ar_updn"
    config, warnings = load_conf(text)
    options = config.options
    assert (options.part_enforce, options.m_key_lease_period, options.routing_engine) == ("off", 11, ("updn",))
    assert len(warnings) == 2


@pytest.mark.parametrize(
    ("text", "code", "keywords"),
    [
        ("console local", UNSUPPORTED_KEY, ["opensm.conf:1", "console"]),
        ("ar_sl_mask 0x00ff\nshield_mode 1", UNSUPPORTED_KEY, ["ar_sl_mask, shield_mode", "NVIDIA", "static"]),
        ("sweep_intervall 5", UNKNOWN_KEY, ["'sweep_intervall'", " sweep_interval"]),
        ("qos_sl2vl 0,1", SUSPICIOUS_SETTING, ["qos", "-Q"]),
    ],
)
def test_ineffective_key_gives_warning(load_conf, text, code, keywords):
    [warning] = load_conf(text).warnings
    assert warning.code == code
    assert all(keyword in warning.text for keyword in keywords)


def test_unsupported_keys_with_no_op_values_give_no_warning(load_conf):
    assert load_conf("fdr10 0x1\nconsole off\nm_key_per_port FALSE\nscatter_ports 8").warnings == ()


@pytest.mark.parametrize("text", ["m_key_per_port TRUE", "sa_enhanced_trust_model TRUE", "mkey 0x12", "lmc 8", "m_key"])
def test_unsupported_security_key_or_invalid_value_aborts_startup(load_conf, text):
    with pytest.raises(FileError, match=r"opensm\.conf:1"):
        load_conf(text)


@pytest.mark.parametrize(
    "line", ["m_key 0xc0ffee42z", "sa_kye 0xc0ffee42", "m_key0xc0ffee42", "0xc0ffee42", "c0ffee42", "m_key:0xc0ffee42"]
)
def test_messages_never_contain_secrets(load_conf, line):
    try:
        output = str(load_conf(line).warnings)
    except FileError as error:
        output = str(error)
    assert "opensm.conf:1" in output and "ffee" not in output


def test_fingerprints_depend_on_semantics_and_exclude_secrets():
    def find_differing_topics(first, second):
        return {
            topic
            for topic, digest in first.compute_fingerprints().items()
            if second.compute_fingerprints()[topic] != digest
        }

    def build_config(text):
        return replace(Configuration(), partitions=parse_partitions(text, "p"))

    assert find_differing_topics(
        Configuration.from_options(), Configuration.from_options(lmc=1, sm_priority=3, m_key=5)
    ) == {"addresses", "keys"}
    assert not find_differing_topics(Configuration.from_options(m_key=5), Configuration.from_options(m_key=6))
    assert not find_differing_topics(build_config("a=1:ALL;"), build_config("\nb = 0x8001 : ALL=limited ;"))
    assert find_differing_topics(build_config("a=1:ALL;"), build_config("a=1:ALL=full;")) == {"partitions"}
    assert str(0xC0FFEE42) not in repr(Options(m_key=0xC0FFEE42))


def test_only_default_partitions_file_may_be_absent(load_conf, config_path):
    default_path = config_path.with_name("partitions.conf")
    assert not load_conf(f"partition_config_file {default_path}").config.partitions.from_file
    with pytest.raises(FileError, match=r"partitions\.conf.*No such file"):
        load_conf("", partition_config_file=default_path)
    with pytest.raises(FileError, match=r"tenants\.conf.*No such file"):
        load_conf(f"partition_config_file {config_path.with_name('tenants.conf')}")
    default_path.symlink_to("unmounted")
    with pytest.raises(FileError, match=r"partitions\.conf.*No such file"):
        load_conf("")


def test_explicit_partitions_file_must_have_rules(load_conf, config_path):
    default_path = config_path.with_name("partitions.conf")
    default_path.write_text("# nothing yet\n")
    assert "no rules" in load_conf("").warnings[0].text
    with pytest.raises(FileError, match=r"partitions\.conf.*no rules"):
        load_conf("", partition_config_file=default_path)


@pytest.mark.parametrize("name", ["opensm.conf", "partitions.conf", "qos-policy.conf"])
@pytest.mark.parametrize("new_content", [None, "", "# comment\n", "lmc 9;"])
def test_failed_reload_keeps_previous_configuration(config_path, name, new_content):
    for each in ("opensm.conf", "partitions.conf", "qos-policy.conf"):
        config_path.with_name(each).write_text((SAMPLES / each).read_text())
    valid_config = load_configuration(None, {}).config
    if new_content is None:
        config_path.with_name(name).unlink()
    else:
        config_path.with_name(name).write_text(new_content)
    config, warnings = load_configuration(None, {}, valid_config)
    assert config is valid_config
    assert {warning.code for warning in warnings} == {RELOAD_REJECTED} and name in warnings[0].text


def test_reload_retains_restart_only_values(load_conf):
    old = load_conf("lmc 1").config
    new, warnings = load_conf("lmc 2\nsm_priority 9", previous=old)
    assert find_changed_keys(old.options, new.options) == ["sm_priority"]
    assert [(warning.code, "lmc" in warning.text) for warning in warnings] == [(NEEDS_RESTART, True)]
