"""The page in a real Chromium. Each test fails on any console error, and on any request beyond the file."""

import shutil

import numpy as np
import pytest

from megadeep.report.page import write_report
from tests.report.made_up import ENTROPY, TOKENS, stuck, write_lines, write_mixture, write_run
from tests.runs import lines, train

pytestmark = pytest.mark.slow

# Playwright switches off Chromium's own background requests. No name resolves either, should one remain.
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
DRAWN = """figure => {
  const plot = figure.querySelector("div");
  return {
    traces: plot.data.map(({x, y, z, meta, name, zmin, zmax}) => ({x, y, z, meta, name, zmin, zmax})),
    y_range: plot._fullLayout.yaxis.range,
    phases: (plot.layout.shapes ?? []).map(shape => shape.x0),
    x_title: plot.querySelector(".xtitle")?.textContent,
    marks: plot.querySelectorAll(".js-line, .point, .hm image").length,
  };
}"""


@pytest.fixture(scope="module")
def chromium():
    if not (
        path := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    ):
        pytest.skip("needs chromium on the PATH")
    return path


@pytest.fixture
def opened(chromium, tmp_path):
    """Opens the report of some folders. The browser starts only then, as a test may fork ranks before."""
    manager, started, troubles = pytest.importorskip("playwright.sync_api").sync_playwright(), [], []

    def open_report(*folders):
        write_report(folders, file := tmp_path / "page.html")
        started.append(manager.start())
        page = started[0].chromium.launch(executable_path=chromium, args=FLAGS).new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: troubles.append(str(error)))
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        own = (file.as_uri(), "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(own) or troubles.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_report
    for playwright in started:
        playwright.stop()
    assert not troubles


def figures(page, caption):
    return page.locator("figure").filter(has=page.get_by_text(caption, exact=True))


def drawn(figure):
    """Scrolls to a plot as a reader would, and returns what it then shows."""
    figure.scroll_into_view_if_needed()
    figure.and_(figure.page.locator("[data-drawn]")).wait_for()
    return figure.evaluate(DRAWN)


def of_role(plot, role):
    return [trace for trace in plot["traces"] if trace["meta"] == role]


def rows(page, table):
    return [row.split("\t") for row in page.locator(f".{table} tbody tr").all_inner_texts()]


def test_a_sweep_of_sixty_runs_shows_which_shape_is_best(opened, tmp_path):
    for layers, hidden in ((4, 64), (16, 32)):
        for rule, worse in (("deepnorm", 0), ("pre-ln", 0.05)):
            for rate in range(1, 6):
                for seed in range(3):
                    settings = {"model.layers": layers, "model.hidden": hidden, "model.residual": rule}
                    is_lost = (layers, rule, rate, seed) == (16, "pre-ln", 5, 0)
                    write_run(
                        tmp_path / f"sweep/{layers}-{rule}-{rate}-{seed}",
                        settings | {"optimizer.lr": rate / 100, "run.seed": seed},
                        loss=9 * ENTROPY
                        if is_lost
                        else 2 - layers / 100 + worse + abs(rate - 3) / 5 + seed / 50,
                        events=stuck() * is_lost,
                        own=lambda step, n=layers: {f"wrong/hops-{k}": k / n / step for k in (1, 2)},
                        signal=lambda step, layer, name, size=1e9 if is_lost else layers: size * (1 + layer),
                    )
    page, best = opened(tmp_path / "sweep"), "layers=16 hidden=32 residual=deepnorm lr=0.03"
    ranking = rows(page, "ranking")
    assert ranking[0] == [
        best,
        "3 finished",
        "1.8600",
        "1.8400 to 1.8800",
        "best",
        "1,000",
        "2,000",
        "3.20e7",
        "32 s",
    ]
    assert (len(ranking), ranking[1][4], ranking[-1][1]) == (20, "+0.0500", "1 collapsed\n2 finished")
    assert page.locator("figure[data-drawn]").count() < 5  # The rest wait until they are on the screen.

    depth = of_role(drawn(figures(page, "final validation loss")), "shapes")
    assert [(each["name"], each["x"]) for each in depth] == [
        ("residual=deepnorm", [4, 16]),
        ("residual=pre-ln", [4, 16]),
    ]
    assert [*depth[0]["y"], *depth[1]["y"]] == pytest.approx([1.98, 1.86, 2.03, 1.91])

    loss, steps = figures(page, "training loss"), np.arange(1, 21)
    assert [each["name"].split()[-1] for each in of_role(drawn(loss), "mean")] == ["lr=0.03"] * 4
    axes = {"tokens": TOKENS, "FLOPs": TOKENS * 16_000, "training time": 1.6, "steps": 1}
    for axis, per_step in axes.items():
        page.select_option("[name=axis]", label=axis)
        plot = drawn(loss)
        assert of_role(plot, "mean")[0]["x"] == pytest.approx(per_step * steps)
        assert (plot["x_title"], plot["marks"]) == (axis.replace("training time", "seconds of training"), 4)
    mean, band = (of_role(plot, role)[0]["y"] for role in ("mean", "band"))
    assert [band[19], mean[19], band[20]] == pytest.approx([1.84, 1.86, 1.88])

    page.click("[name=all]")
    plot = drawn(loss)
    assert [each["name"] for each in of_role(plot, "lost")] == ["16-pre-ln-5-0 (collapsed)"]
    assert 3 < plot["y_range"][1] < 4
    page.select_option("[name=lost]", label="must fit")
    assert drawn(loss)["y_range"][1] > 9 * ENTROPY
    page.click("[name=none]")
    page.get_by_label(best).check()
    page.select_option("[name=seeds]", label="each run")
    assert [each["name"] for each in drawn(loss)["traces"]] == [f"16-deepnorm-3-{seed}" for seed in range(3)]

    page.select_option("[name=seeds]", label="mean and range")
    page.get_by_label("layers=4 hidden=64 residual=deepnorm lr=0.03").check()
    assert of_role(drawn(figures(page, "wrong/hops-2")), "mean")[1]["y"] == pytest.approx(0.5 / steps)
    deep, wide = drawn(figures(page, "wrong"))["traces"]
    assert [*deep["y"], *wide["y"]] == pytest.approx([1 / 320, 1 / 160, 1 / 80, 1 / 40])
    deep, wide = of_role(drawn(figures(page, "branch_ratio")), "mean")
    assert (wide["x"], wide["y"], deep["x"][-1], deep["y"][-1]) == (
        [0.25, 0.5, 0.75, 1],
        [4, 8, 12, 16],
        1,
        256,
    )

    for name in ("4-deepnorm-1-0", "16-pre-ln-5-0"):
        page.get_by_role("link", name=name).click()
        heat = drawn(page.locator("details", has_text=name).locator("figure").first)
        scale = [heat["traces"][0][end] for end in ("zmin", "zmax")]
        assert (scale, heat["marks"]) == (pytest.approx(np.log10([4, 256])), 1)
    assert "collapsed: the loss is stuck" in page.locator("summary", has_text=name).inner_text()


def test_text_from_a_run_stays_text(opened, tmp_path):
    name, evil = "<b>bold & <script>document.title=1", "</script><img src=x onerror=document.title=1><i>"
    for number, folder in enumerate((name, "plain")):
        write_run(
            tmp_path / "runs" / folder,
            {"model.layers": 1 + number, "model.residual": evil * number},
            own=lambda step: {f"{evil}/{evil}": step, f"{evil}/b": 1},
            events=[
                {"event": "spike", "step": 7, "signal": evil},
                {"event": "phase", "step": 9, "phase": evil},
            ],
        )
    used = [{"stack": evil, "loss_skipped": loss, "angle_degrees": 5} for loss in (1.9, 3)]
    write_lines(tmp_path / "runs/plain/layer-use.json", [{"step": 9, "loss": 2, "tokens": 9, "layers": used}])
    page = opened(tmp_path / "runs")
    for figure in page.locator("figure").all():
        assert drawn(figure)["marks"]
    assert (page.title(), page.locator("img, i:not([data-swatch]), b:not(.lost)").count()) == (
        f"{name}, plain",
        0,
    )
    assert {name, "plain"} == set(page.locator("summary h3").all_inner_texts())
    assert {f"residual={evil}", evil, f"script><img src=x onerror=document.title=1><i>/{evil}"} <= set(
        page.locator("svg text").all_text_contents()
    )


def test_real_runs_with_phases_validation_sets_and_smoothing(opened, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name * 900)
    shape = {"model.layers": 1, "data.train": [tmp_path / "a.txt", tmp_path / "b.txt"], "train.steps": 12}
    ramp = {"phases": [{"after_step": 4, "set": {"train.global_batch": 24}}]}
    ramped, plain = (
        train(tmp_path / "ramp", shape, ramp),
        train(tmp_path / "plain", shape, {"optimizer.lr": 0.001}),
    )
    page, losses = opened(ramped.folder, plain.folder), ramped.column("loss")
    page.select_option("[name=axis]", label="tokens")
    page.select_option("[name=window]", label="mean of 10 steps")

    def of_ramp(plot):
        return next(trace for trace in plot["traces"] if trace["name"] == "ramp")

    plot = drawn(figures(page, "training loss"))
    assert (of_ramp(plot)["x"], plot["phases"]) == (ramped.column("tokens"), [4 * 12 * 16])
    means = [np.mean(losses[max(0, n - 9) : n + 1]) for n in range(12)]
    assert of_ramp(plot)["y"] == pytest.approx(means, rel=1e-6)
    last = lines(ramped.folder / "metrics.jsonl")[-1]["valid_loss/b"]
    assert of_ramp(drawn(figures(page, "validation loss: b")))["y"][-1] == pytest.approx(last, rel=1e-6)
    assert rows(page, "settings") == [
        ["train.global_batch", "12\nafter step 4: 24", "12"],
        ["optimizer.lr", "0.003", "0.001"],
    ]
    assert [drawn(each)["marks"] for each in page.locator("[data-kind=heat]").all()] == [1] * 8


def test_a_mixture_shows_each_layers_load_and_its_dead_experts(opened, tmp_path):
    write_mixture(tmp_path / "run", lambda step, layer: [50, 50, 50, 50] if layer == 1 else [0, 50, 50, 100])
    page = opened(tmp_path / "run")
    plot = drawn(figures(page, "decoder: each expert's load over the mean"))
    assert plot["marks"] == 1
    assert [(each["x"], each["z"]) for each in plot["traces"]] == [([1, 3], [[1, 1, 1, 1], [0, 1, 1, 2]])]
    assert {"1,000", "400", "0.00 to 2.00"} <= set(rows(page, "runs")[0])
    assert "(decoder layer 3: number 0)" in page.locator("p.lost").inner_text()
