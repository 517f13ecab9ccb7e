"""The experts' loads in `report`, and in the trackers."""

import json

import pytest

from megadeep.config.training import MonitorConfig
from megadeep.monitor.trackers import Trackers
from tests.commands import call
from tests.experts.support import SHORT, experts, loads
from tests.report.made_up import write_mixture, write_run
from tests.runs import lines, train


def report(capsys, folder):
    status, out, err = call(capsys, "report", folder, "--json")
    assert status == 0, err
    return json.loads(out)[0], err


def test_the_summary_of_a_real_run(tmp_path, capsys):
    run = train(tmp_path, SHORT, experts(every=2), {"monitor.layers_every": 2})
    found, _ = report(capsys, run.folder)
    start = next(line for line in lines(run.folder / "events.jsonl") if line["event"] == "start")
    assert found["parameters"] > found["active_parameters"] == start["active_parameters"]
    tokens, names = loads(run), {name for _, name in loads(run)}
    sums = [list(map(sum, zip(tokens[2, name], tokens[4, name], strict=True))) for name in names]
    relative = [8 * each / sum(layer) for layer in sums for each in layer]
    assert len(relative) == 16
    extremes = found["smallest_expert_load"], found["largest_expert_load"]
    assert extremes == pytest.approx((min(relative), max(relative)))


def test_a_dense_run_has_no_loads(tmp_path, capsys):
    found, err = report(capsys, write_run(tmp_path / "run"))
    assert (found["active_parameters"], found["largest_expert_load"], found["dead_experts"]) == (
        1000,
        None,
        None,
    )
    assert err == ""


@pytest.mark.parametrize("steps", [8, 2000])  # The longer log is read from its end.
def test_an_expert_is_dead_if_the_last_five_steps_starve_it(tmp_path, capsys, steps):
    def tokens(step, layer):
        is_recent, is_last = step > steps - 5, step == steps
        return (
            [200 - 2 * is_recent, 2 if is_recent else 200, 0 if is_last else 125, 100]
            if layer == 3
            else [9] * 4
        )

    found, err = report(capsys, write_mixture(tmp_path / "run", tokens, steps=steps, every=1))
    assert found["dead_experts"] == [{"stack": "decoder", "layer": 3, "experts": [1]}]
    assert (found["smallest_expert_load"], found["largest_expert_load"]) == pytest.approx((0.02, 1.98))
    assert err.startswith("WARNING: run: 1 dead expert(s)") and "(decoder layer 3: number 1)" in err
    assert f"steps {steps - 4:,} to {steps:,}" in err


def test_too_few_tokens_condemn_no_expert(tmp_path, capsys):
    found, err = report(capsys, write_mixture(tmp_path / "run", lambda step, layer: [0, 3, 4, 5]))
    assert (found["smallest_expert_load"], found["dead_experts"], err) == (0, [], "")


def test_a_warning_stays_short(tmp_path, capsys):
    folder = write_mixture(tmp_path / "run", lambda step, layer: [9999] + [0] * 63, {"model.layers": 100})
    found, err = report(capsys, folder)
    assert len(found["dead_experts"]) == 50 and "3,150 dead" in err and "and 42 more layers" in err
    assert len(err) < 700


@pytest.mark.parametrize("tokens", [lambda step: 7, lambda step: ["many"], lambda step: [1] * step])
def test_damaged_counts_are_named(tmp_path, capsys, tokens):
    folder = write_mixture(tmp_path / "run", lambda step, layer: tokens(step))
    status, _, err = call(capsys, "report", folder, "--json")
    assert status == 2 and "layers.jsonl does not hold" in err


def test_trackers_get_numbers_and_no_lists(tmp_path):
    class Kept(dict):
        def log(self, step, values):
            self.update(values)

    trackers = Trackers(MonitorConfig(), tmp_path, {}, pytest.fail)
    trackers.active["kept"] = kept = Kept()
    more = [{"expert_tokens": [1, 3]}, {}, {"expert_tokens": [10, 10, 40]}, {"expert_tokens": [0, 0]}]
    trackers.log({"step": 1}, [{"stack": "decoder", "layer": 0, "grad_norm": 4} | each for each in more])
    norms = {f"layers/grad_norm_{name}": 4 for name in ("min", "median", "max")}
    assert kept == norms | {"layers/expert_load_min": 0.5, "layers/expert_load_max": 2}
