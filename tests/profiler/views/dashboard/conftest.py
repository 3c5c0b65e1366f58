"""One browser, one TensorBoard and one page of each kind: loading them is most of the cost."""

import os
from pathlib import Path
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.dashboard import find_chromium, tensorboard
from minitrain.cli import main
from tests.profiler.views.dashboard import runs

expect.set_options(timeout=30_000)  # only a failing test waits this long

_CELLS = """(table) => [...table.tBodies[0].rows].map((row) => [...row.cells].map((cell) => {
    const size = cell.querySelector("data");
    return size ? Number(size.value) : cell.textContent;
}))"""


class Dashboard:
    """The page, as its user finds things: by their roles and labels."""

    def __init__(self, browser, address, framed, home=None):
        self.page = browser.new_page(viewport={"width": 1280, "height": 900})
        self.root = self.page.frame_locator("iframe") if framed else self.page
        self.problems = []
        self._own = ("data:", "blob:", home or address)
        # TensorBoard 2.22's own page asks for its fonts outside --path_prefix, and gets none.
        self._fonts = (urljoin(address, "/font-roboto/"),) if framed else ()
        self.page.on("pageerror", lambda error: self.problems.append(error))
        self.page.on("console", self._console)
        self.page.on("request", self._request)
        self.page.goto(address)
        self.panel = self.root.get_by_role("tabpanel")

    def _request(self, request):
        outer = request.frame is self.page.main_frame
        if not request.url.startswith(self._own + self._fonts * outer):
            self.problems.append(request)

    def _console(self, message):
        # The browser asks for an icon by itself, and a tab opened alone has none.
        url = message.location["url"]
        excused = url.endswith("/favicon.ico") or url.startswith(self._fonts)
        if message.type == "error" and not excused:
            self.problems.append(message)

    def set_theme(self, name):
        if self.root is self.page:
            self.page.emulate_media(color_scheme=name.lower())
        else:
            self.page.locator("app-header-dark-mode-toggle button").click()
            self.page.get_by_role("menuitem", name=name).click()

    def settle(self):
        expect(self.root.locator("#panel")).to_have_attribute("aria-busy", "false")
        expect(self.root.locator('[aria-busy="true"]')).to_have_count(0)

    def open(self, tab, **choices):
        self.root.get_by_role("tab", name=tab).click()
        self.settle()
        self.pick(**choices)

    def pick(self, **choices):
        for name, value in choices.items():
            self.control(name.replace("_", " ").capitalize()).select_option(str(value))
            self.settle()

    def control(self, label):
        return self.root.get_by_label(label, exact=True)

    def rows(self, label):
        """Each cell's text or, for a size, its bytes."""
        table = self.root.get_by_role("table", name=label, exact=True)
        while (more := table.locator("..").get_by_role("button", name="Show more")).count():
            more.click()
        return table.evaluate(_CELLS)

    def tile(self, label):
        return int(self.control(label).locator("data").first.get_attribute("value"))

    def lines(self):
        plotted = "(chart) => chart.data.map(({ name, x, y }) => [name, { x, y }])"
        return dict(self.root.get_by_role("figure").evaluate(plotted))

    def point_at(self, share, steps=1):
        """Move the mouse to that share of the chart's width.

        Plotly delays a second move's hover by 50 ms, and can lose a click that this falls into.
        """
        area = self.root.locator(".nsewdrag").first
        area.scroll_into_view_if_needed()
        box = area.bounding_box()
        x, y = box["x"] + share * box["width"], box["y"] + box["height"] / 2
        self.page.mouse.move(x, y, steps=steps)

    def zoom(self, start, end):
        self.point_at(start)
        self.page.mouse.down()
        self.point_at(end, steps=2)
        self.page.mouse.up()
        expect(self.root.get_by_role("button", name="Reset zoom")).to_be_visible()

    def check(self):
        problems, self.problems[:] = self.problems[:], []
        assert not problems


@pytest.fixture(scope="package")
def browser():
    chromium = find_chromium()
    if chromium is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("The dashboard's tests need chromium on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="package")
def logdir(browser, tmp_path_factory):
    root = tmp_path_factory.mktemp("logdir")
    runs.write_two_ranks(root / "ranks", runs.MARKUP)
    config = Path(__file__).parents[4] / "configs" / "gpt.yaml"
    small = ["model.layers=1", "model.width=32", "trainer.max_steps=4", "data.test.start=0.998"]
    for name, size in (("gpt", 8), ("gpt-wide", 16)):
        changes = [f"log_dir={root / name}", f"data.batch_size={size}", "device=cpu"]
        assert main(["train", str(config), *small, *changes]) == 0
    return root


@pytest.fixture(scope="package")
def _served(browser, logdir):
    with tensorboard("--logdir", logdir, "--path_prefix=/under/here") as address:
        dashboard = Dashboard(browser, f"{address}#minitrain_memory", framed=True, home=address)
        yield dashboard
        dashboard.page.close()


@pytest.fixture(scope="package")
def _offline(browser, logdir, tmp_path_factory):
    file = tmp_path_factory.mktemp("report") / "report.html"
    assert main(["report", str(logdir / "ranks"), "-o", str(file)]) == 0
    return Dashboard(browser, file.as_uri(), framed=False)


@pytest.fixture
def served(_served):
    yield _served
    _served.check()


@pytest.fixture(params=["_served", "_offline"], ids=["tensorboard", "report"])
def either(request):
    """Showing rank 1 of `runs.write_two_ranks`."""
    dashboard = request.getfixturevalue(request.param)
    dashboard.open("Overview", run="ranks", rank=1)
    yield dashboard
    dashboard.check()


@pytest.fixture
def bare_tab(browser, tmp_path):
    """The tab alone, without TensorBoard's slow page around it, on a --logdir_spec of no runs."""
    with tensorboard(f"--logdir_spec=mine:{tmp_path}") as address:
        frame = f"{address}data/plugin_entry.html?name=minitrain_memory"
        dashboard = Dashboard(browser, frame, framed=False, home=address)
        yield dashboard
        dashboard.page.close()
    dashboard.check()
