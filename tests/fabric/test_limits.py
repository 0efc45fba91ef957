import pytest

from ibweave.fabric import builder
from ibweave.fabric.formats.parser import parse_topology
from ibweave.fabric.source import load_fabric
from ibweave.util.errors import FileError, OperatorError


def test_file_is_rejected_at_first_switch_over_limit():
    text = "".join(f'Switch 254 "s{index}"\n' for index in range(60_000))
    with pytest.raises(FileError, match=r"big\.topo:10001: .*10,000 switches"):
        parse_topology(text, "big.topo")


def test_declared_ports_count_towards_port_limit():
    text = 'Switch 2 "s"\n' + "".join(f'Ca 254 "h{index}"\n' for index in range(5000))
    with pytest.raises(FileError, match="1,000,000 ports"):
        parse_topology(text, "big.topo")


@pytest.mark.parametrize("spec", ["line 40000 0", "torus 40 40 40 0", "dragonfly 200 0 50"])
def test_generator_over_switch_limit_is_rejected(spec, monkeypatch):
    monkeypatch.setattr(builder, "MAX_SWITCHES", 100)
    with pytest.raises(OperatorError, match="100 switches"):
        load_fabric(spec)


def test_generator_over_port_limit_is_rejected_before_build(monkeypatch):
    monkeypatch.setattr(builder, "MAX_TOTAL_PORTS", 100)
    monkeypatch.delattr(builder.Builder, "build")
    with pytest.raises(OperatorError, match="100 ports"):
        load_fabric("random 20 40 0")
