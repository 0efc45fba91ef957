import csv
import io
import json
import zipfile
from datetime import date

import openpyxl
import pytest
from click.testing import CliRunner

from ibweave.cabling import spreadsheet
from ibweave.cabling.parser import parse_gbps, read_plan
from ibweave.cli import main
from ibweave.fabric.formats.writer import format_topology
from ibweave.util.errors import FileError
from tests.cabling.support import HEADER, build_fabric, build_topology, format_plan, list_rows, rotate_plugs


@pytest.fixture
def run_compare(tmp_path):
    def run_command(plan_text, topology, *flags):
        (tmp_path / "plan").write_text(plan_text)
        (tmp_path / "actual").write_text(topology)
        return CliRunner().invoke(main, ["compare", str(tmp_path / "plan"), str(tmp_path / "actual"), *flags])

    return run_command


def read_cables(path):
    return [str(cable[1:]).lower() for cable in read_plan(path).cables]


@pytest.fixture
def expected_cables(tmp_path):
    (path := tmp_path / "reference.csv").write_text(format_plan(list_rows()))
    cables = read_cables(path)
    assert len(cables) == 40
    return cables


@pytest.mark.parametrize("separator", spreadsheet.SEPARATORS)
@pytest.mark.parametrize("change_case", [str, str.upper, str.lower])
@pytest.mark.parametrize(
    "header",
    [
        HEADER,
        ["Cable ID", "From Device", "From Port", "To Device", "To Port", "Speed (Gb/s)"],
        ["cable_label", "SrcNode", "SrcPort", "DstNode", "DstPort", "Link Rate"],
        ["Cable #", "A-Side Name", "A-Side Port", "Z-Side Name", "Z-Side Port", "Rate"],
    ],
)
def test_resaved_csv_gives_the_same_cables(tmp_path, expected_cables, separator, change_case, header):
    header = ["Source Rack", *header, "Cable Length"]
    rows = [["A9", *(f" {cell} " for cell in row), "3 m"] for row in list_rows()]
    rows[24:24] = [[], [""] * 8, ["", "", "Uplinks"], header]
    text = 'Pod 1, "as built"; rev 2\r\n\r\n' + format_plan(rows, header, delimiter=separator)
    (path := tmp_path / "plan.csv").write_text(change_case(text), encoding="utf-8-sig", newline="")
    assert read_cables(path) == expected_cables


def test_workbook_gives_the_cables_of_its_visible_sheets(tmp_path, expected_cables):
    rows = [[float(cell) if cell.isdigit() else cell for cell in row] for row in list_rows()]
    workbook = openpyxl.Workbook()
    workbook.active.append(["Cover", date(2026, 1, 4)])
    for title, sheet_rows in {"Hosts": rows[:24], "ISLs": rows[24:], "Old": rows[:3]}.items():
        sheet = workbook.create_sheet(title)
        for row in (["Pod 1"], [], HEADER, *sheet_rows):
            sheet.append(row)
    workbook["Old"].sheet_state = "hidden"
    workbook.save(path := tmp_path / "plan.xlsx")
    assert read_cables(path) == expected_cables
    assert read_plan(path).cables[24].location == "ISLs row 4"


def test_workbook_over_the_expansion_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(spreadsheet, "MAX_WORKBOOK_BYTES", 1 << 20)
    openpyxl.Workbook().save(path := tmp_path / "plan.xlsx")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding", bytes(1 << 20))
    with pytest.raises(FileError, match="limit of 1 MiB"):
        read_plan(path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("plan.xlsx", "text", "not a valid xlsx"),
        ("plan.csv", "a,b\n1,2", "no header row"),
        ("plan.csv", format_plan([]), "no cables"),
        ("plan.csv", format_plan([["K1", "a", 1, "b", 2, "fast"]]), ":2: 'fast'"),
        ("plan.csv", format_plan([["K1", "", 1, "b", 2]]), ":2: .* without a device"),
        ("plan.csv", format_plan([]) + 'K1,a,1,b,2,,"note\nK2,a,2,b,3', ":2: is not valid CSV"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(FileError, match=message):
        read_plan(path)


def test_rate_notations():
    assert set(map(parse_gbps, ("ndr", "4x NDR", "400", "400G", "400 Gb/s", "NDR 400Gbps", "400G NDR"))) == {400}
    assert set(map(parse_gbps, ("2xNDR", "NDR200", "HDR", "200,0"))) == {200}


def test_partial_plan_fails_only_if_strict(run_compare):
    plan_text = format_plan(list_rows()[:24])
    assert run_compare(plan_text, build_topology()).exit_code == 0
    result = run_compare(plan_text, build_topology(), "--strict", "--json")
    assert result.exit_code == 1
    assert [each["kind"] for each in json.loads(result.stdout)] == ["extra"] * 16


def test_csv_output_has_no_formula(run_compare):
    rows = list_rows()
    rows[0][0] = "=1+1"
    topology = build_topology(renamed={"node5 mlx5_0": "@SUM(A1)"}, slow_label="K0000")
    result = run_compare(format_plan(rows[:20]), topology, "--csv", "--strict")
    cells = [cell for row in csv.reader(io.StringIO(result.stdout)) for cell in row]
    assert "'=1+1" in cells
    assert any("@SUM(A1)" in cell for cell in cells)
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)


def test_plan_wiring_reports_swapped_rails(tmp_path):
    fabric = build_fabric()
    rotate_plugs(fabric, "node2 mlx5_0", "node2 mlx5_3")
    (path := tmp_path / "fabric.net").write_text(format_topology(fabric))
    result = CliRunner().invoke(main, ["plan", str(path), "--wiring", "--json"])
    assert [anomaly["kind"] for anomaly in json.loads(result.stdout)] == ["rail"]
