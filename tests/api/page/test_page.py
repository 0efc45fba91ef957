"""The page in Chromium, against real SM processes."""

import re
from itertools import combinations, groupby
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from ibweave.fabric.builder import Builder
from ibweave.fabric.formats.writer import format_topology

BOXES_SCRIPT = """[...map.layout.boxes.values()].map((box) => ({
    name: box.node.label, x: box.x, y: box.y, width: box.width, top: box.top, bottom: box.outerBottom,
    hosts: box.hostLinks.length, label: box.label }))"""


def find_overlaps(boxes):
    return [
        (first["name"], second["name"])
        for first, second in combinations(boxes, 2)
        if abs(first["x"] - second["x"]) < (first["width"] + second["width"]) / 2 - 0.01
        and first["top"] < second["bottom"]
        and second["top"] < first["bottom"]
    ]


def test_cut_link_is_rerouted_and_reconnected(start_sm, open_page):
    driver = open_page(start_sm("fattree2 8").url).wait_for_subnet_up()
    assert "ticket" not in driver.page.url
    expect(driver["#figures"]).to_contain_text("32 hosts12 switches64 cables")
    driver.select_node("Path from", "host1")
    driver.select_node("Path to", "host22")
    hops = driver["#path li .row span"]
    expect(hops).to_have_text([re.compile(f"^{name}") for name in ("host1:1 → leaf0", "leaf0:", "spine", "leaf5:")])
    port = int(re.search(r"leaf0:(\d+)", old_hop := hops.nth(1).inner_text())[1])
    assert driver.has_colour_near(driver.get_point_on_link("leaf0", port, 0.1), "path")

    driver.click_button("#path", "Cut")
    expect(driver["#toast"]).to_have_text(re.compile(r"Rerouted.*\d+ ms"))
    expect(hops.nth(1)).not_to_contain_text(old_hop)
    expect(hops).to_have_count(4)
    expect(driver["#alarms"]).to_contain_text(f"leaf0 port {port}")
    new_port = int(re.search(r"leaf0:(\d+)", hops.nth(1).inner_text())[1])
    assert driver.has_colour_near(driver.get_point_on_link("leaf0", new_port, 0.1), "path")
    assert driver.has_colour_near(driver.get_point_on_link("leaf0", port, 0.2), "error")

    driver.click_button("#details", "Plug back")
    expect(driver["#alarms"]).to_contain_text("No active alarms")
    expect(driver["#events"]).to_contain_text("Cleared IW201")
    assert not driver.has_colour_near(driver.get_point_on_link("leaf0", port, 0.2), "error")


def test_nodes_and_links_are_selected_by_search_and_by_pointer(start_sm, open_page):
    driver = open_page(start_sm("fattree2 8").url).wait_for_subnet_up()
    (host,) = driver.page.request.get(f"{driver.base_url}v1/nodes?node=host17").json()
    (address,) = host["addresses"]
    for text in ("HOST17", host["guid"], host["guid"][-8:], address["guid"], f"lid {address['lid']}"):
        driver.select_node("Find a node", text)
        expect(driver["#details h3"]).to_have_text("host17")
        driver.page.keyboard.press("Escape")
        expect(driver["#details"]).to_be_hidden()
    driver["#search"].fill("nobody")
    expect(driver["header [role=listbox]"]).to_have_text("No node matches")

    driver.click_button("#zoom", "Fit")
    driver["#map"].hover(position=driver.get_node_position("host30"))
    expect(driver["#tooltip"]).to_contain_text(re.compile(r"host30.*on leaf7:3"))
    driver["#map"].click(position=driver.get_node_position("spine2"))
    expect(driver["#details .ports button"]).to_have_count(8)
    driver["#map"].click(position=driver.get_point_on_link("leaf0", 5, 0.1))
    expect(driver["#details"]).to_contain_text(re.compile("Port 5 ofleaf0.*4xEDR, 100 Gb/s"))
    driver.click_button("#details", "Add load")
    expect(driver["#details"]).to_contain_text(re.compile(r"Load(79|80|81)%"))
    driver.page.keyboard.press("Escape")
    driver["header"].hover()
    point = driver.get_point_on_link("leaf0", 5, 0.1)
    assert driver.has_colour_near(point, "loads[2]") or driver.has_colour_near(point, "loads[3]")

    light_background = driver.evaluate_script("map.palette.background")
    driver["#theme"].click()
    assert driver.evaluate_script("map.palette.background") != light_background


def test_large_tree_groups_its_pods_and_shows_every_fault(start_sm, open_page):
    driver = open_page(start_sm("fattree3 18 spine_hosts=1 cut=0.02").url).wait_for_subnet_up()
    boxes = sorted(driver.evaluate_script(BOXES_SCRIPT), key=lambda box: (box["y"], box["x"]))
    groups = [name for name, _ in groupby(box["name"].partition("-")[0] for box in boxes)]
    assert groups[9:] == [f"{level}{pod}" for level in ("spine", "leaf") for pod in range(18)]
    assert sorted(groups[:9]) == [f"core{plane}" for plane in range(9)]
    assert not find_overlaps(boxes)
    assert {box["label"] for box in boxes} == {"none"}

    for port, inject_fault in (("leaf3-2:12", "cut"), ("spine11-4:14", "degrade"), ("leaf15-0:10", "errors")):
        driver.inject_fault(port, inject_fault)
    for pattern in ("leaf3-2 port 12.*IW201", "spine11-4 port 14.*IW601", "leaf15-0 port 10.*IW602"):
        expect(driver["#alarms li"].filter(has_text=re.compile(pattern))).to_have_count(1)
    expect(driver["#state"]).to_contain_text("3 alarms")
    assert driver.has_colour_near(driver.get_point_on_link("leaf3-2", 12, 0.2), "error")
    assert driver.has_colour_near(driver.get_point_on_link("spine11-4", 14, 0.2), "warning")
    assert driver.has_colour_near(driver.get_point_on_link("leaf15-0", 10, 0.2), "warning")

    driver.click_button("#alarms", "IW201")
    expect(driver["#details"]).to_contain_text(re.compile("leaf3-2.*Statedown"))
    expect(driver["#details .alarm small"]).not_to_be_empty()  # the alarm's advice
    (leaf,) = [box for box in driver.evaluate_script(BOXES_SCRIPT) if box["name"] == "leaf3-2"]
    assert leaf["label"] != "none"
    assert 300 < leaf["x"] < 900

    driver["#map"].hover(position=leaf)
    driver.page.mouse.wheel(0, -300)
    driver.page.mouse.down()
    driver["#map"].hover(position={"x": leaf["x"] + 100, "y": leaf["y"]})
    driver.page.mouse.up()
    (zoomed_leaf,) = [box for box in driver.evaluate_script(BOXES_SCRIPT) if box["name"] == "leaf3-2"]
    assert zoomed_leaf["width"] > leaf["width"]
    assert zoomed_leaf["x"] == pytest.approx(
        leaf["x"] + 100, abs=3
    )  # the zoom is about the pointer, and the drag pans by 100


def test_a_torus_is_a_grid_by_its_coordinates(start_sm, open_page):
    boxes = open_page(start_sm("torus 4 5 1 2").url).wait_for_subnet_up().evaluate_script(BOXES_SCRIPT)
    boxes_by_position = sorted(boxes, key=lambda box: (box["y"], box["x"]))
    assert [box["name"] for box in boxes_by_position] == [f"sw{x}-{y}-0" for x in range(4) for y in range(5)]
    assert len({box["y"] for box in boxes}) == 4
    assert not find_overlaps(boxes)


def test_hostile_node_descriptions_are_not_parsed_as_markup_in_an_irregular_fabric(start_sm, open_page, tmp_path):
    markup = "<img src=x onerror=alert(1)><b>&amp;'"
    builder, ring = Builder(), [f"sw{number}" for number in (0, 5, 2, 7, 4, 1, 6, 3)]
    for switch, next_switch in zip(ring, ring[1:] + ring[:1], strict=True):
        builder.add_link(switch, builder.add_ca(f"{markup}{switch}").description)
        builder.add_link(switch, next_switch)
    (tmp_path / "ring.net").write_text(format_topology(builder.build()))
    driver = open_page(start_sm(str(tmp_path / "ring.net")).url).wait_for_subnet_up()
    assert not find_overlaps(driver.evaluate_script(BOXES_SCRIPT))
    assert (
        driver.evaluate_script("map.layout.unbundled.filter((link) => map.layout.joinsAdjacentBoxes(link)).length") >= 7
    )

    name = f"{markup}sw4"
    driver.inject_fault("sw4:2", "degrade")  # its HCA link
    driver.select_node("Path from", name)
    driver.select_node("Path to", "sw0")
    driver.select_node("Find a node", name)
    driver["#search"].fill("<img")
    driver["#map"].hover(position=driver.get_node_position(name))
    for selector in ("#alarms", "#events", "#details", "#path ol", "#tooltip", "header [role=listbox]"):
        expect(driver[selector]).to_contain_text(name)
    expect(driver["img"]).to_have_count(1)  # the logo


def test_page_reports_a_lost_connection_and_reconnects_to_a_new_sm(start_sm, open_page):
    first_sm = start_sm("star 3")
    driver = open_page(first_sm.url).wait_for_subnet_up()
    first_sm.kill()
    expect(driver["#state"]).to_have_text("Connection lost")
    expect(driver["#banner"]).to_contain_text("This is the fabric as it was at")

    second_sm = start_sm("pair", port=urlsplit(driver.base_url).port)
    expect(driver.wait_for_subnet_up()["#figures"]).to_contain_text("2 hosts0 switches")
    expect(driver["#banner"]).to_be_empty()
    expect(driver["#events li"].filter(has_text="Entering MASTER")).to_have_count(1)

    driver["#map"].click(position=driver.get_node_position("host1"))
    driver.click_button("#details", "host0:1, up")
    driver.click_button("#details", "Drop to 1x")  # with the session token of the killed SM
    expect(driver["#toast"]).to_contain_text("ibweave page --sim")
    with driver.page.expect_response("**/v1/session"):
        driver.page.goto(second_sm.url)
    driver.click_button("#details", "Drop to 1x")
    expect(driver["#alarms"]).to_contain_text("IW601")


def test_standby_banner_is_shown_until_takeover(start_lab, open_page):
    lab = start_lab("star 3")
    master = lab.start_ibweave("-p", "9", host=lab.hosts[0])
    master.wait_for_line("SUBNET UP")
    standby = lab.start_ibweave("-p", "1", "--listen", "0", host=lab.hosts[1])
    driver = open_page(standby.wait_until(lambda: re.search(r"http://\S+", standby.output))[0])
    expect(driver["#banner"]).to_contain_text(re.compile("This SM is a standby. The master is at 0x"))

    master.stop()
    expect(driver.wait_for_subnet_up()["#banner"]).to_be_empty()
    driver["#map"].click(position=driver.get_node_position("host2"))
    driver.click_button("#details", "sw0:3, up")
    expect(driver["#details"]).to_contain_text("Rate")
    expect(driver["button.fault"]).to_have_count(0)  # the SM does not know that ibsim is a simulator
