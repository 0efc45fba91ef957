import os
from contextlib import ExitStack

import pytest

from tests.api.page.driver import CHROMIUM, PageDriver, launch_chromium, run_simulated_sm


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which other tests must not find
def browser():
    if not CHROMIUM:
        fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        fail_or_skip("There is no `chromium` on PATH.")
    with launch_chromium() as launched_browser:
        yield launched_browser


@pytest.fixture
def start_sm(browser, tmp_path_factory):
    with ExitStack() as stack:
        yield lambda fabric, **options: stack.enter_context(
            run_simulated_sm(fabric, tmp_path_factory.mktemp("sm"), **options)
        )


@pytest.fixture
def open_page(browser):
    """Opens a URL. At teardown, asserts that the page raised no error and made no cross-site request."""
    drivers = []

    def open_url(url, **options):
        drivers.append(PageDriver(browser, url, **options))
        return drivers[-1]

    yield open_url
    for driver in drivers:
        driver.page.close()
    assert not [violation for driver in drivers for violation in driver.violations]
