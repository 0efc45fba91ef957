"""Times the map's frames, drawn without a GPU at 1600 by 900: python -m tests.api.page.frame_times ["fattree3 36"]"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.api.page.driver import PageDriver, launch_chromium, run_simulated_sm

CAMERA_MOVES = {
    "zooming in and out": "camera.zoomAt(1.08 ** sign, 600, 400)",
    "panning at 3x": "camera.zoomAt(3 / camera.zoom, 600, 400) ?? camera.pan(15 * sign, 0)",
    "panning where names show": "camera.zoomAt(map.layout.getReadableZoom(camera) / camera.zoom, 600, 400)"
    " ?? camera.pan(15 * sign, 0)",
}
FRAME_TIMES_SCRIPT = """(async () => {
    const times = [];
    for (let frame = 0; frame <= 120; frame++) {
        const sign = frame < 60 ? 1 : -1;
        map.moveCamera((camera) => MOVE);
        await new Promise(requestAnimationFrame);
        times.push(performance.now());
    }
    return times;
})()"""


def get_cpu_time_ms(cdp_session):
    """Return the CPU time of the page's main thread, which also paints the canvases."""
    metrics = cdp_session.send("Performance.getMetrics")["metrics"]
    return next(1000 * metric["value"] for metric in metrics if metric["name"] == "TaskDuration")


def main(fabric="fattree3 36"):
    with (
        tempfile.TemporaryDirectory() as directory,
        run_simulated_sm(fabric, Path(directory)) as sm,
        launch_chromium() as browser,
    ):
        sm.wait_for_line("SUBNET UP")
        start_time = time.monotonic()
        driver = PageDriver(browser, sm.url).wait_for_subnet_up()
        driver.evaluate_script("null")
        print(f"first frame: {time.monotonic() - start_time:.1f} s")
        cdp_session = driver.page.context.new_cdp_session(driver.page)
        cdp_session.send("Performance.enable", {"timeDomain": "threadTicks"})
        for name, move in CAMERA_MOVES.items():
            start_cpu_ms = get_cpu_time_ms(cdp_session)
            frame_times = np.diff(driver.evaluate_script(FRAME_TIMES_SCRIPT.replace("MOVE", move)))
            median, percentile_95 = np.percentile(frame_times, [50, 95])
            cpu = (get_cpu_time_ms(cdp_session) - start_cpu_ms) / len(frame_times)
            print(
                f"{name}: median {median:.0f} ms, 95th percentile {percentile_95:.0f} ms, {cpu:.0f} ms of CPU a frame"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
