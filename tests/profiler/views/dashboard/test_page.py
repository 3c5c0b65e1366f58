"""The page in a real browser. Every test also fails on a console error or an outside request."""

import dataclasses
import json
import re
import shutil
from collections import Counter

import pytest
from playwright.sync_api import expect

from benchmarks import synthetic
from minitrain.cli import main
from minitrain.profiler.run.folder import RunFolder
from minitrain.profiler.run.records import CATEGORIES, Block, End, Failure, Start, Step, Trace
from minitrain.profiler.run.writer import RunWriter
from minitrain.sizes import format_size
from tests.profiler.views.dashboard import runs
from tests.profiler.views.dashboard.runs import MARKUP, MIB


@pytest.fixture
def cli_json(capsys):
    def run(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def odd_runs(logdir):
    """Written together, so that one poll finds them all."""
    live = {"parameters": 3 * MIB, "activations": 9 * MIB}
    failure = Failure(1, "train", "forward", "", True, "b", "m.py:7", 8 * MIB, 12 * MIB, None, live)
    runs.write(
        logdir / "oom", (8, 5), end=End("out_of_memory", {}, failure=failure), limit=16 * MIB
    )
    in_test = dataclasses.replace(failure, step=0, mode="test")
    runs.write(logdir / "oom-in-test", (8, 5), end=End("out_of_memory", {}, failure=in_test))
    for rank, sizes in enumerate([(8, 9), (7, 6)]):
        writer = runs.start(logdir / "peak-in-test", rank, 2)
        writer.step(runs.step(0, sizes[0] * MIB))
        writer.step(runs.step(0, sizes[1] * MIB, "test"))
        writer.close(End("finished", {}))
    runs.write(logdir / "shrunk", (8,), 0, 2)
    runs.write(logdir / "shrunk", (20,), 1, 2, end=End("out_of_memory", {}, failure=failure))
    alone = Start("cpu", 1, "host", 0, 0.0, resumed_at=1)
    RunWriter(RunFolder(logdir / "shrunk", 0), alone).close(End("finished", {}))
    writer = runs.start(logdir / "numbered")
    blocks = [Block(0, None, number * MIB, "parameters", f"net.{number}") for number in (10, 3, 1)]
    writer.trace(Trace(0, "train", blocks, [(0, "forward")], []), 0)
    writer.close(End("finished", {}))
    runs.write(logdir / "roomy", limit=8 * 2**30)
    runs.write(logdir / "lowered", limit=8 * MIB)
    runs.write(logdir / MARKUP)
    synthetic.long_run(logdir / "long", 5000)
    writer = runs.start(logdir / "uncounted")
    writer.step(Step(0, "train", {"forward": None}, process_bytes=100 * MIB))
    writer.close(End("finished", {}))
    tensors = [Block(0, None, MIB, ""), Block(0, None, 4, "parameters", "net")]
    unnamed = {"categories": {"unattributed": MIB}, "tensors": tensors}
    failed = End("out_of_memory", {}, failure=Failure(0, "train", "forward", "", True, **unnamed))
    for name in ("traceable", "untraceable"):
        runs.start(logdir / name, traceable=name == "traceable").close(failed)
    (runs.write(logdir / "damaged") / "rank-0/steps.jsonl").write_bytes(b"\0\xff\n")
    (runs.write(logdir / "newer") / "run.json").write_text('{"format": 99}')


def test_every_tab_agrees_with_show_json(served, logdir, cli_json):
    shown = cli_json("show", logdir / "gpt")
    trace = shown["trace"]
    categories = {name: size for name, size in trace["categories"].items() if size}

    served.open("Overview", run="gpt")
    assert served.tile("Peak") == shown["peak_bytes"]
    assert {row[0]: row[1] for row in served.rows("Categories")} == categories
    train, lines = [s for s in shown["steps"] if s["mode"] == "train"], served.lines()
    for line, field in (("peak", "peak_bytes"), ("end of step", "end_bytes")):
        assert [y * MIB for y in lines[line]["y"]] == [step[field] for step in train]
    assert lines["traced step"]["x"] == [t["step"] for t in shown["traced"] if t["mode"] == "train"]

    served.open("Timeline")
    lines = served.lines()
    top = lines["total"]["y"].index(trace["peak_bytes"] / MIB)
    assert {name: lines[name]["y"][top] * MIB for name in categories} == categories

    served.open("Modules")
    inside = sum(row["bytes"] for row in trace["modules"] if row["name"].startswith("h."))
    assert {row[0]: row[1] for row in served.rows("Modules")}["h"] == inside

    served.open("Tensors")
    tensors = [(t["bytes"], t["category"], t["source"] or "–") for t in trace["tensors"]]  # noqa: RUF001
    assert [(row[0], row[1], row[5]) for row in served.rows("Tensors")] == tensors
    served.pick(group_by="module")
    modules = {row["name"]: row["bytes"] for row in trace["modules"]}
    assert {row[0]: row[2] for row in served.rows("Tensors")} == modules
    served.pick(group_by="nothing")


def test_comparing_runs_agrees_with_diff_json(served, logdir, cli_json):
    changes = cli_json("diff", logdir / "gpt", logdir / "gpt-wide")
    served.open("Compare", new_run="gpt-wide", base_run="gpt")
    assert [served.tile("Base peak"), served.tile("New peak")] == [*changes["peak_bytes"].values()]
    for group, name in (
        ("categories", "category"),
        ("modules", "module"),
        ("sources", "source line"),
    ):
        expected = [[*row.values()] for row in changes[group] if row["change"]]
        assert [row[:4] for row in served.rows(f"Change by {name}")] == expected != []


def test_ranks_lie_side_by_side_and_the_worst_is_named(either):
    expected = [["rank 0", "finished", 17 * MIB], ["rank 1highest peak", "finished", 27 * MIB]]
    assert [row[:3] for row in either.rows("Ranks")] == expected
    expect(either.root.get_by_role("figure")).to_contain_text("limit 32.0 MiB")
    either.root.get_by_role("button", name="rank 0").click()
    either.settle()
    assert either.tile("Peak") == 17 * MIB
    expect(either.control("Peak")).to_contain_text("on rank 0")
    expect(either.panel).to_contain_text("Rank 1 has the run's peak, 27.0 MiB.")


def test_a_zoom_lasts_to_another_rank(either):
    shown = "(chart) => chart.layout.xaxis.range"
    either.zoom(0.1, 0.5)
    steps = either.root.get_by_role("figure").evaluate(shown)
    either.pick(rank=0)
    assert either.root.get_by_role("figure").evaluate(shown) == steps
    either.root.get_by_role("button", name="Reset zoom").click()


def test_a_shape_is_found_as_python_prints_it(served):
    served.open("Tensors", run="gpt")
    shape = next(row[2] for row in served.rows("Tensors") if "," in row[2])
    served.control("Search").fill(shape.replace(",", ", "))
    assert {row[2] for row in served.rows("Tensors")} == {shape}
    served.control("Search").fill("")


def test_two_runs_are_compared_by_their_highest_ranks(served):
    served.open("Overview", run="gpt")
    served.open("Compare")
    served.open("Overview", run="ranks", rank=0)
    served.open("Compare")
    assert served.tile("New peak") == 27 * MIB


def test_timeline_names_what_is_hovered_and_lists_what_is_clicked(either):
    either.open("Timeline", step="train-0")
    lines = either.lines()
    assert lines["total"]["y"] == [4, 13, 15, 16, 15, 13, 4]
    expect(either.root.get_by_role("figure")).to_contain_text("peak 16.0 MiB")
    either.point_at(lines["total"]["x"][1])
    expect(either.root.locator(".hovertext")).to_contain_text(re.compile("module: net.a.*op: mm"))
    either.page.mouse.down()
    either.page.mouse.up()
    expect(either.panel).to_contain_text("Live at moment 1: 13.0 MiB, in forward of net.a")
    assert [row[0] for row in either.rows("Live tensors")] == [9 * MIB, 3 * MIB, MIB]
    assert float(either.control("Moment").input_value()) == pytest.approx(lines["total"]["x"][1])
    either.control("Moment").press("ArrowRight")
    expect(either.panel).to_contain_text("Live at moment 2: 15.0 MiB")
    either.root.get_by_role("button", name="Go to the peak").click()
    assert either.rows("Live tensors")[2][:2] == [2 * MIB, "activationsrecomputed"]


def test_traced_step_opens_its_timeline_which_zooms(either):
    either.point_at(1 / 6)  # the chart runs from -0.25 to 1.25, and step 0 was traced
    expect(either.root.locator(".hoverlayer")).to_contain_text("step 0 was traced")
    either.page.mouse.down()
    either.page.mouse.up()
    expect(either.panel).to_contain_text("Memory through step 0")
    either.settle()
    x = either.lines()["total"]["x"]
    either.zoom(x[2] + 0.02, x[4] - 0.02)
    assert either.lines()["total"]["y"] == [15, 16, 15]
    either.root.get_by_role("button", name="Reset zoom").click()
    assert either.lines()["total"]["x"] == x
    either.zoom(x[0], x[1])
    either.root.get_by_role("button", name="Go to the peak").click()
    assert either.lines()["total"]["x"] == x


def test_another_tab_opens_at_its_top(either):
    scrolled = "() => scrollY"
    either.page.set_viewport_size({"width": 1280, "height": 500})
    either.root.get_by_role("button", name="Open its timeline").scroll_into_view_if_needed()
    assert either.panel.evaluate(scrolled) > 0
    either.root.get_by_role("button", name="Open its timeline").click()
    either.settle()
    assert either.panel.evaluate(scrolled) == 0
    either.page.set_viewport_size({"width": 1280, "height": 900})


def test_modules_sort_and_drill_down(either):
    either.open("Modules", step="train-1")
    either.root.get_by_role("button", name="Parameters").click()
    either.root.get_by_role("button", name="Parameters").click()
    assert either.rows("Modules")[0][:3] == [MARKUP, 3 * MIB, 0]
    either.root.locator(".slice", has_text="net").locator("path").click()
    expect(either.control("Module path")).to_have_text("(model)net")
    kept = [23 * MIB, 3 * MIB, 0, 0, 20 * MIB, 20 * MIB]
    assert sorted(row[:7] for row in either.rows("Modules")) == [["net", *kept], ["net.a", *kept]]
    either.control("Module path").get_by_role("button", name="(model)").click()
    assert len(either.rows("Modules")) == 4
    net = either.root.get_by_role("table").get_by_role("button", name="net", exact=True)
    net.press("Enter")
    expect(either.control("Module path")).to_have_text("(model)net")
    expect(net).to_be_focused()
    either.control("Module path").get_by_role("button", name="(model)").click()


def test_tensors_are_searched_and_grouped(either):
    either.open("Tensors", step="train-1")
    groups = {
        "source line": ["m.py:1", 2, 21 * MIB],
        "module": ["net.a", 2, 23 * MIB],
        "op": ["mm", 1, 20 * MIB],
        "dtype": ["float32", 3, 24 * MIB],
    }
    for group, (name, count, size) in groups.items():
        either.pick(group_by=group)
        assert either.rows("Tensors")[0][:3] == [name, str(count), size]
    either.pick(group_by="nothing")
    for text in ("f32[20]", "float32[20]", "f32[20 mm", "net.* mm"):
        either.control("Search").fill(text)
        assert [row[0] for row in either.rows("Tensors")] == [20 * MIB]
    either.control("Search").fill("(no line)")
    assert [row[0] for row in either.rows("Tensors")] == [3 * MIB, MIB]
    either.control("Search").fill("M.PY:1 add")
    assert [row[:2] for row in either.rows("Tensors")] == [[MIB, "temporaries"]]
    either.pick(group_by="op", step="train-0")
    assert [row[:3] for row in either.rows("Tensors")] == [["add", "1", MIB]]
    either.pick(group_by="nothing")
    either.control("Search").fill("")


def test_an_order_lasts_to_another_step_and_grouping(either):
    either.open("Tensors", step="train-1")
    size = either.root.get_by_role("button", name="Size")
    size.dblclick()
    either.pick(step="train-0")
    assert [row[0] / MIB for row in either.rows("Tensors")] == [1, 1, 2, 3, 9]
    expect(size.locator("..")).to_have_attribute("aria-sort", "ascending")
    either.pick(group_by="module")
    assert [row[2] / MIB for row in either.rows("Tensors")] == [1, 3, 12]
    size.click()
    either.pick(group_by="nothing")

    either.open("Modules", step="train-1")
    either.root.get_by_role("button", name="Parameters").dblclick()
    either.pick(step="train-0")
    assert [row[2] / MIB for row in either.rows("Modules")] == [0, 3, 3, 3]
    either.pick(size_by="at_peak_bytes")
    assert [row[1] / MIB for row in either.rows("Modules")] == [15, 12, 12, 3]


def test_steps_and_ranks_are_compared(either):
    either.open("Compare")
    if either.control("Base run").is_visible():
        either.pick(base_run="ranks")
    either.pick(base_rank=1, base_step="train-1", new_rank=0, new_step="train-0")
    assert either.tile("Change") == -12 * MIB
    for title, name, rest in (
        ("category", "activations", 2),
        ("module", "net.a", 3),
        ("source line", "m.py:1", 1),
    ):
        expected = [name, (20 + rest) * MIB, (8 + rest) * MIB, -12 * MIB]
        assert [row[:4] for row in either.rows(f"Change by {title}")] == [expected]


def test_markup_in_a_name_stays_text(either):
    for tab in ("Timeline", "Modules", "Tensors"):
        either.open(tab, step="train-1")
        if tab == "Timeline":
            either.point_at(either.lines()["total"]["x"][2])
            expect(either.root.locator(".hovertext")).to_contain_text(f"op: {MARKUP}")
        if tab != "Tensors":
            expect(either.root.get_by_role("figure")).to_contain_text(MARKUP)
        expect(either.root.get_by_role("table")).to_contain_text(MARKUP)
        expect(either.root.locator("img, a")).to_have_count(0)


def test_dark_mode_is_followed(either):
    title = either.root.locator(".xtitle")
    expect(title).to_have_css("fill", "rgb(98, 107, 122)")
    either.set_theme("Dark")
    expect(title).to_have_css("fill", "rgb(165, 172, 184)")
    either.set_theme("Light")
    expect(title).to_have_css("fill", "rgb(98, 107, 122)")


def test_the_page_has_pythons_categories_and_sizes(served):
    sizes = [0, 1023, 1024, 9 * MIB // 4, 11 * MIB // 4, -9 * MIB // 4, 9 * 2**27, 2**40]
    script = """async (_, sizes) => {
        const { COLOURS, size } = await import(new URL("format.js", document.baseURI));
        return [[...COLOURS], sizes.map(size)];
    }"""
    colours, texts = served.panel.evaluate(script, sizes)
    expected = (*CATEGORIES, "ddp_buckets", "fsdp_gathered")
    assert Counter(name for name, _ in colours) == Counter(expected)
    assert len({colour for _, colour in colours}) == len(colours)
    assert texts == [format_size(size) for size in sizes]


def test_a_traces_warning_goes_wherever_its_figures_do(either):
    for tab in ("Overview", "Timeline", "Modules", "Tensors"):
        either.open(tab, rank=1)
        expect(either.panel).not_to_contain_text("Cut short.")
        either.pick(rank=0)
        of_run = ["Rank 1 has the run's peak, 27.0 MiB."] * (tab == "Overview")
        expect(either.panel.locator(".warning")).to_have_text([*of_run, "Cut short."])
    either.open("Compare", new_rank=1)
    if either.control("Base run").is_visible():
        either.pick(base_run="ranks")
    either.pick(base_rank=0)
    expect(either.panel.locator(".warning")).to_have_text("Base: Cut short.")


@pytest.mark.usefixtures("odd_runs")
class TestOddRuns:
    def test_out_of_memory_comes_first(self, served):
        served.open("Overview", run="oom")
        first = served.panel.locator(".card").first
        expect(first).to_contain_text("at m.py:7. It asked for 8.0 MiB with 12.0 MiB live")
        assert served.rows("Categories at the failure")[0][:2] == ["activations", 9 * MIB]
        expect(first).to_contain_text("activations: set engine.activation_checkpointing")
        expect(served.panel).not_to_contain_text("No findings")
        assert served.lines()["out of memory"] == {"x": [1], "y": [12]}

    def test_a_failure_or_peak_in_a_test_step_is_charted(self, served):
        served.open("Overview", run="oom-in-test")
        assert served.lines()["out of memory in test step 0"] == {"x": [1.5], "y": [12]}
        served.pick(run="peak-in-test")
        assert served.lines()["peak"]["y"] == [9]
        served.pick(steps="train")
        assert served.lines()["peak"]["y"] == [8]
        for rank, peak in ((1, 7), (0, 9)):
            served.pick(rank=rank)
            assert served.lines()["peak"]["y"] == [peak]

    def test_a_rank_that_left_at_a_resume_keeps_its_own_failure(self, served):
        served.open("Overview", run="shrunk")
        names = [row[0] for row in served.rows("Ranks")]
        assert names == ["rank 0highest peak", "rank 1left at a resume"]
        expect(served.panel).not_to_contain_text("Out of memory on")
        served.pick(rank=1)
        expect(served.panel).to_contain_text("Out of memory on rank 1")
        expect(served.panel).to_contain_text("resumed without this rank. Choose rank 0")

    def test_step_that_stopped_early_is_no_saving(self, served):
        served.open("Timeline", run="oom", step="train-1")
        expect(served.panel).to_contain_text("step 1, until it stopped")
        expect(served.root.get_by_role("figure")).to_contain_text("limit 16.0 MiB")
        served.open("Compare", base_run="oom")
        expect(served.panel).to_contain_text("New: the run stopped early")
        served.pick(base_step="train-0", new_step="train-1")
        expect(served.panel).to_contain_text("New: the step stopped early")
        expect(served.panel).not_to_contain_text("Base: the step stopped early")

    def test_comparing_runs_gives_a_finding_that_only_the_new_one_has(self, served):
        served.open("Compare", new_run="long", base_run="roomy")
        expect(served.panel).to_contain_text("Only in the new run: Spike")
        served.pick(new_run="roomy", base_run="long")
        expect(served.panel).not_to_contain_text("Spike")

    def test_a_row_of_several_modules_is_found_as_the_terminal_prints_it(self, served):
        served.open("Tensors", run="numbered")
        for pasted, sizes in (("net.{1,3} (2)", [3, 1]), ("net.{1,...}", [1])):
            served.control("Search").fill(pasted)
            assert [row[0] / MIB for row in served.rows("Tensors")] == sizes
        served.control("Search").fill("")

    def test_distant_limit_does_not_flatten_the_chart(self, served):
        served.open("Overview", run="roomy")
        expect(served.root.get_by_role("figure")).to_contain_text("limit 8.00 GiB, far above")
        assert served.lines()["peak"]["y"] == [15]  # in MiB

    def test_one_step_spike_is_drawn_and_reported(self, served, logdir, cli_json):
        served.open("Overview", run="long")
        peak = served.lines()["peak"]
        assert len(peak["x"]) < 2500
        assert peak["y"][peak["x"].index(synthetic.spike_step(5000))] == 2400 / 1024
        (finding,) = cli_json("show", logdir / "long")["findings"]
        expect(served.control("Findings")).to_have_text(finding["message"])

    def test_zooming_away_from_a_spike_rescales_the_sizes(self, served):
        served.open("Overview", run="long")
        served.zoom(0.1, 0.2)
        top = served.root.get_by_role("figure").evaluate("(chart) => chart.layout.yaxis.range[1]")
        assert 1 < top / (synthetic.USUAL_BYTES / 2**30) < 1.2

    def test_a_limit_that_was_set_later_is_not_drawn_under_a_step(self, served):
        served.open("Timeline", run="lowered")
        expect(served.root.get_by_role("figure")).to_contain_text("peak 15.0 MiB")
        expect(served.root.get_by_role("figure")).not_to_contain_text("limit")

    def test_what_was_not_measured_is_not_zero(self, served):
        served.open("Overview", run="uncounted")
        expect(served.control("Peak")).to_contain_text("not measured")
        expect(served.panel).not_to_contain_text("0 B")
        assert "peak" not in served.lines()

    def test_run_with_no_trace_says_how_to_get_one(self, served):
        for tab in ("Timeline", "Modules", "Tensors"):
            served.open(tab, run="uncounted")
            expect(served.panel).to_contain_text("Train again with profiler.trace=auto")
        served.open("Compare", base_run="gpt")
        expect(served.panel).to_contain_text("The new run has no trace")

    @pytest.mark.parametrize(("run", "offers"), [("traceable", 2), ("untraceable", 0)])
    def test_a_trace_is_offered_only_where_one_can_be_taken(
        self, served, logdir, capsys, run, offers
    ):
        served.open("Overview", run=run)
        expect(served.panel).to_contain_text("Out of memory")
        assert main(["show", str(logdir / run)]) == 0
        for shown in (served.panel.inner_text(), capsys.readouterr().out):
            assert len(re.findall(r"profiler\.trace=(auto|\[0])", shown)) == offers
        assert main(["show", str(logdir / run), "--step", "2"]) == 2
        assert ("profiler.trace" in capsys.readouterr().err) == bool(offers)

    def test_an_unknown_module_is_not_called_no_module(self, served):
        served.open("Overview", run="traceable")
        assert [row[2] for row in served.rows("Tensors at the failure")] == ["\N{EN DASH}", "net"]

    def test_unreadable_run_gets_its_sentence(self, served):
        for run, advice in (("damaged", "Train again"), ("newer", "Upgrade")):
            served.open("Overview", run=run)
            expect(served.root.get_by_role("alert")).to_contain_text(advice)
            expect(served.root.locator("#panel")).to_be_empty()
        served.pick(run=MARKUP)
        expect(served.root.get_by_role("alert")).to_be_hidden()
        assert served.tile("Peak") == 15 * MIB


def test_run_is_followed_from_an_empty_logdir_and_nothing_is_reset(bare_tab, tmp_path):
    page = bare_tab
    expect(page.panel).to_contain_text("There is no minitrain run in this logdir")
    writer = runs.start(tmp_path / "live")
    writer.trace(runs.trace(0, kept=8), 0)
    for number in range(20):
        writer.step(runs.step(number, 15 * MIB))
    expect(page.control("Status")).to_contain_text("running20 steps")
    expect(page.control("Run")).to_have_value("mine/live")
    page.settle()
    page.zoom(0.25, 0.5)
    shown_range = "(chart) => chart.layout.xaxis.range"
    zoomed = page.root.get_by_role("figure").evaluate(shown_range)
    page.open("Tensors")
    page.control("Search").fill("net.a")

    writer.trace(runs.trace(20, kept=30), 20)
    writer.step(runs.step(20, 37 * MIB))
    writer.close(End("finished", {}))
    runs.write(tmp_path / "newest")
    expect(page.control("Step")).to_contain_text("step 20")
    expect(page.control("Run")).to_contain_text("mine/newest")
    expect(page.control("Search")).to_be_focused()
    assert [row[0] for row in page.rows("Tensors")] == [8 * MIB, 3 * MIB]
    page.open("Overview")
    expect(page.control("Status")).to_contain_text("finished21 steps")
    assert page.root.get_by_role("figure").evaluate(shown_range) == zoomed


def test_other_runs_are_followed_as_they_train_and_are_replaced_or_deleted(bare_tab, tmp_path):
    page, writer = bare_tab, runs.start(tmp_path / "live")
    writer.step(runs.step(0, 15 * MIB))
    runs.write(tmp_path / "done", name="old")
    expect(page.control("Run")).to_contain_text("mine/donemine/live")
    page.pick(run="mine/done")
    page.open("Compare", new_run="mine/live")
    for number, size in ((1, 20), (2, 25)):
        writer.step(runs.step(number, size * MIB))
        expect(page.control("New peak")).to_contain_text(f"{size}.0 MiB")
    writer.close(End("finished", {}))
    shutil.rmtree(tmp_path / "live")
    expect(page.panel).to_contain_text("no run named mine/live")
    expect(page.control("New run")).to_have_value("mine/live")

    page.open("Tensors")
    expect(page.panel).to_contain_text("old.py:2")
    shutil.rmtree(tmp_path / "done")
    writer = runs.start(tmp_path / "done", pid=1)  # a process that began at another time
    writer.step(runs.step(0, 15 * MIB))
    writer.trace(runs.trace(0, 8, "new"), 0)
    expect(page.panel).to_contain_text("new.py:2")
    writer.close(End("finished", {}))
