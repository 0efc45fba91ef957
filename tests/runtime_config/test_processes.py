"""Real processes on ibsim."""

from lab.bench.durability import MEMBERSHIP_COUNT, measure_durability


def test_sigkill_under_steady_changes_near_the_limit_loses_none(reference_tools, tmp_path):
    figures = measure_durability("fattree2 4", tmp_path, change_count=10)
    assert figures["lost changes"] == figures["acknowledged with one copy"] == 0
    assert figures["memberships after the takeover"] >= MEMBERSHIP_COUNT + figures["acknowledged changes"]
