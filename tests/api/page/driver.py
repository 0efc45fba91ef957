"""Starts SMs and Chromium, and drives the page through its user interface."""

import os
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from lab.process import Process

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)
TIMEOUT_S = 120  # the first SM may have to compile its Numba kernels


@contextmanager
def launch_chromium():
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS.split()) as browser,
    ):
        yield browser


@contextmanager
def run_simulated_sm(fabric, directory, port=0):
    """Run an SM on a simulated fabric. Its `url` is the page URL that it printed."""
    command = [Path(sys.executable).with_name("ibweave"), "run", "--sim", fabric, "--listen", str(port)]
    sm_process = Process(command, directory, os.environ | {"OSM_CACHE_DIR": str(directory)}, TIMEOUT_S)
    try:
        sm_process.url = sm_process.wait_for_line("http://").split()[-1]
        yield sm_process
    finally:
        sm_process.kill()


class PageDriver:
    """One browser window. `violations` collects script errors, CSP violations and cross-site requests."""

    def __init__(self, browser, url, **options):
        options = {"viewport": {"width": 1600, "height": 900}, "reduced_motion": "reduce"} | options
        self.page = page = browser.new_page(**options)
        self.base_url, self.violations = url.partition("#")[0], []
        page.on("pageerror", lambda error: self.violations.append(error.stack))
        page.on("console", lambda line: "Security Policy" in line.text and self.violations.append(line.text))
        page.on("request", lambda request: request.url.startswith(self.base_url) or self.violations.append(request.url))
        page.goto(url)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def wait_for_subnet_up(self):
        expect(self["#state"]).to_contain_text("Master, subnet up")
        return self

    def evaluate_script(self, expression, argument=None):
        """Evaluates JavaScript that may use `map`, `findNode` and `argument`, once the next frame is drawn."""
        script = f"""async (argument) => {{
            const {{ map }} = await import("./main.js");
            const findNode = (label) => map.fabric.nodes.find((node) => node.label === label);
            for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
            return {expression};
        }}"""
        return self.page.evaluate(script, argument)

    def select_node(self, label, text):
        self.page.get_by_label(label).fill(text)
        self.page.get_by_label(label).press("Enter")
        expect(self.page.get_by_label(label)).not_to_be_focused()

    def click_button(self, selector, button):
        self[selector].get_by_role("button", name=button).first.click()

    def inject_fault(self, port, fault):
        self.evaluate_script(
            '(await import("./api.js")).postJson("sim/faults", argument)', {"port": port, "fault": fault}
        )

    def get_node_position(self, label):
        return self.evaluate_script("map.getRectangles(findNode(argument)).map(({ x, y }) => ({ x, y }))[0]", label)

    def get_point_on_link(self, label, port, fraction=0.5):
        """Return the point at `fraction` of the length of the link at this port."""
        end = "map.fabric.getLinkEnd(findNode(argument[0]).firstPort + argument[1])"
        x0, y0, *_, x1, y1 = self.evaluate_script(f"map.getPolyline({end}.link)", [label, port])
        return {"x": x0 + fraction * (x1 - x0), "y": y0 + fraction * (y1 - y0)}

    def has_colour_near(self, point, colour):
        """Return whether either canvas has a pixel of the palette's `colour` within 7 pixels of `point`."""
        expected_rgb = [int(channel) for channel in re.findall(r"\d+", self.evaluate_script(f"map.palette.{colour}"))]
        pixels = self.evaluate_script(
            "[map.staticCanvas, map.overlayCanvas].flatMap(({ context }) =>"
            " [...context.getImageData(argument.x - 7, argument.y - 7, 14, 14).data])",
            point,
        )
        return any(
            pixels[offset + 3] > 128
            and all(abs(pixels[offset + channel] - expected_rgb[channel]) < 12 for channel in range(3))
            for offset in range(0, len(pixels), 4)
        )
