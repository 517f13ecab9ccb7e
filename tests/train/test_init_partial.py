"""`train.init_partial`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from megadeep.checkpoint.reader import Checkpoint
from megadeep.errors import UserError
from tests.engine.comparison import assert_same_run
from tests.gpu.support import GPU
from tests.runs import assert_same_bits, events, layout, train

BASE = {"model.layers": 3, "model.activation": "gelu", "train.steps": 4, "train.micro_batch": 3}


class LoraFeedForward(nn.Module):
    """The built-in feed-forward under its own names, frozen, with a low-rank term that starts at zero."""

    def __init__(self, config):
        super().__init__()
        self.up = nn.Linear(config.hidden, config.ffn_width).requires_grad_(False)
        self.down = nn.Linear(config.ffn_width, config.hidden).requires_grad_(False)
        self.a = nn.Parameter(0.1 * torch.randn(4, config.hidden))
        self.b = nn.Parameter(torch.zeros(config.ffn_width, 4))

    def forward(self, x):
        return self.down(F.gelu(self.up(x) + F.linear(F.linear(x, self.a), self.b)))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base"), BASE)


def from_(run):
    return {"train.init_from": run.folder, "train.init_partial": True}


@pytest.mark.slow
def test_lora_starts_as_the_built_in_model_and_trains_only_its_own_tensors(tmp_path, base):
    lora = BASE | from_(base) | {"model.ffn_class": "tests.train.test_init_partial:LoraFeedForward"}
    lora |= {"train.freeze": ["embed.*", "*.positions.*", "*.attn*", "*_norm.*"], "optimizer.name": "muon"}
    single = train(tmp_path / "one", lora)
    assert_same_bits({n: single.last[n] for n in base.parameters}, {n: base.last[n] for n in base.parameters})
    own = sorted(f"decoder.layers.{layer}.ffn.{name}" for layer in range(3) for name in "ab")
    assert sorted(single.gradients) == own and all(
        not torch.equal(single.first[n], single.last[n]) for n in own
    )
    assert "decoder layers 0-2: ffn.a, ffn.b" in single.output
    whole = train(tmp_path / "whole", BASE, {"train.init_from": base.folder, "train.steps": 1})
    assert single.column("loss")[0] == pytest.approx(whole.column("loss")[0], rel=1e-6)

    begun = train(tmp_path / "split", lora, layout(2, 2), GPU, {"train.stop_after": 2})
    assert_same_bits(train(tmp_path / "split", lora, layout(data=2)).first, begun.last)
    assert_same_run(begun, single)

    back = train(tmp_path / "back", BASE, from_(single), {"train.steps": 0}, layout(tensor=2))
    assert_same_bits(back.parameters, base.parameters)
    assert events(back.folder, "init_from")[0]["tensors"]["unused"] == own


def test_a_deeper_model_with_another_rule_gets_the_rest_from_the_seed_and_its_own_constants(tmp_path, base):
    other = BASE | {"model.layers": 5, "model.residual": "deepnorm-skip", "model.ffn_hidden": 40}
    other |= {"train.steps": 0}
    run, fresh = train(tmp_path / "run", other, from_(base)), train(tmp_path / "fresh", other)
    loaded = {n for n in run.parameters if n in base.last and base.last[n].shape == run.first[n].shape}
    assert_same_bits(
        run.parameters, {n: (base.last if n in loaded else fresh.first)[n] for n in run.parameters}
    )
    listed = events(run.folder, "init_from")[0]["tensors"]
    assert set(listed["from_seed"]) == run.parameters.keys() - loaded and listed["loaded"] == len(loaded)
    assert set(listed["unused"]) == base.parameters.keys() - loaded != set()
    ours, theirs = (Checkpoint(each.folder / "checkpoints/step-00000000").manifest for each in (run, fresh))
    assert (ours.constants, ours.lr_multipliers) == (theirs.constants, theirs.lr_multipliers)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.hidden": 48}, "would load nothing"),
        (
            {"model.layers": 4, "train.init_partial": False},
            r"model\.layers cannot .* train\.init_partial=true",
        ),
        ({"train.init_from": None}, r"train\.init_partial would have no effect: it needs train\.init_from"),
    ],
)
def test_refusals(tmp_path, base, change, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", BASE, from_(base), change)
    assert not (tmp_path / "run").exists()
