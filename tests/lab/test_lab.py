"""The fabric check detects faults, and the reference tool cache survives interruption."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import reference_tools as fetcher
from lab.process import LabError


def test_fabric_check_reflects_fabric_state(start_lab):
    lab = start_lab("fattree2 4")
    assert {"inactive_ports", "unreachable"} <= lab.check_fabric().faults.keys()

    sm = lab.start_opensm("-R", "ftree")
    sm.wait_for_line("SUBNET UP")
    assert lab.check_fabric().is_clean
    assert sm.mad_counts.count_lft_sets() == len(lab.switches)
    assert lab.measure_path_queries(20)["paths_answered"] == 20

    assert sm.stop() == 0
    lab.unlink("leaf1", 3)
    assert lab.check_fabric().unreachable


def test_fabric_check_detects_credit_loop(start_lab):
    lab = start_lab("torus 6 1 1 1")
    lab.start_opensm().wait_for_line("SUBNET UP")

    assert lab.check_fabric().faults == {"credit_loop": True}


def test_wait_on_exited_process_raises_with_its_output(start_lab):
    program = start_lab("fattree2 4").start(sys.executable, "-c", "raise SystemExit('fatal error')")

    with pytest.raises(LabError, match=r"exited with 1:\s+fatal error"):
        program.wait_for_line("never")


def test_reference_tools_need_only_base_system_libraries(reference_tools):
    programs = [
        reference_tools.root / name for name in ("usr/sbin/opensm", "usr/sbin/ibnetdiscover", "usr/bin/ibdmchk")
    ]
    dependencies = [line.split() for line in reference_tools.run("ldd", *programs).stdout.splitlines() if "=>" in line]

    system_libraries = {
        name.partition(".")[0] for name, _, path, *_ in dependencies if not path.startswith(str(reference_tools.root))
    }

    assert system_libraries <= {"libc", "libm", "libdl", "libpthread", "libresolv", "libgcc_s", "libstdc++", "libz"}


def test_build_once_is_atomic_and_runs_once_under_concurrency(tmp_path):
    target = tmp_path / "target"
    builds = []

    def interrupt_build(work_directory):
        (work_directory / "partial").touch()
        raise KeyboardInterrupt

    def complete_build(work_directory):
        builds.append(list(work_directory.iterdir()))
        (work_directory / "complete").touch()
        return work_directory / "complete"

    with pytest.raises(KeyboardInterrupt):
        fetcher.build_once(target, interrupt_build)
    assert not target.exists()
    with ThreadPoolExecutor() as pool:
        list(pool.map(fetcher.build_once, [target] * 4, [complete_build] * 4))
    assert target.exists() and builds == [[]]


def test_nothing_is_fetched_without_apt(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fetcher, "CACHE", tmp_path)
    monkeypatch.setenv("PATH", os.devnull)

    fetcher.main()

    assert "apt-get" in capsys.readouterr().out
    assert not fetcher.get_reference_tools().ready
