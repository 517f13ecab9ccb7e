"""`layers.jsonl` against float64. `tests.engine.comparison` holds it to be the same on every layout."""

import pytest
import torch

from megadeep.train.inputs import checked_inputs
from tests.engine.test_families import PAIRS
from tests.engine.test_updates import loss_of
from tests.model.reference import Reference
from tests.runs import assert_same_bits, layout, lines, small_config, train


class Observed(Reference):
    """Keeps each sublayer's skip path, branch and output."""

    def residual(self, name, x, branch, alpha):
        skip = alpha * (self.norm(f"{name}_norm", x) if self.config.residual == "deepnorm-skip" else x)
        self.seen[name] = skip, branch(name, x), super().residual(name, x, branch, alpha)
        return self.seen[name][2]


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm().item()


@pytest.mark.parametrize("rule", ["deepnorm", "deepnorm-skip"])
def test_each_signal_is_what_the_docs_say(tmp_path, rule):
    settings = PAIRS | {
        "model.residual": rule,
        "model.dropout": 0,
        "train.steps": 1,
        "monitor.layers_every": 1,
    }
    run, config = train(tmp_path, settings, layout(pipeline=2, data=2)), small_config(tmp_path, settings)
    batch = checked_inputs(config, None)[1].train.batch(range(12))
    reference = Observed(config.model, {name: run.first[name] for name in run.gradients}, pad_id=257)
    reference.seen = {}
    loss_of(reference, batch).backward()

    logged = lines(tmp_path / "layers.jsonl")
    assert [(line["stack"][0], line["layer"]) for line in logged] == [
        *zip("eeedd", [0, 1, 2, 0, 1], strict=True)
    ]
    for line in logged:
        prefix = f"{line['stack']}.layers.{line['layer']}."
        real = torch.from_numpy(batch.source if line["stack"] == "encoder" else batch.inputs) != 257
        names = [name for name in run.gradients if name.startswith(prefix)]
        skips, branches, outputs = zip(
            *(v for k, v in reference.seen.items() if k.startswith(prefix)), strict=True
        )
        expected = {
            "grad_norm": norm(reference.weights[name].grad for name in names),
            "activation_variance": outputs[-1][real].var(dim=-1, correction=0).mean().item(),
            "branch_ratio": norm(x[real] for x in branches) / norm(x[real] for x in skips),
            "update_ratio": norm(run.last[n] - run.first[n] for n in names)
            / norm(run.first[n] for n in names),
        }
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_monitoring_changes_no_bit_and_logs_each_step_once(tmp_path):
    quiet = train(tmp_path / "quiet", {"monitor.layers_every": 0})
    assert not (quiet.folder / "layers.jsonl").exists()
    train(tmp_path / "watched", {"checkpoint.every": 5})
    (tmp_path / "watched/checkpoints/step-00000010").rename(tmp_path / "lost")
    watched = train(tmp_path / "watched")
    assert_same_bits(watched.last, quiet.last)
    steps = [line["step"] for line in lines(watched.folder / "layers.jsonl")]
    assert steps == [step for step in (2, 4, 6, 8, 10) for _ in range(7)]
