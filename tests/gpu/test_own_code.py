"""Users' own layers, callbacks and datasets, on GPUs."""

import pytest
import torch
from torch import nn

import megadeep
from tests.engine.comparison import assert_same_run
from tests.gpu.support import BF16, BRIEF, GPU, as_launched
from tests.runs import column, layout, small_config, train

pytestmark = pytest.mark.slow


class Gated(nn.Module):
    """It has a buffer, which must follow it to the GPU."""

    def __init__(self, config):
        super().__init__()
        self.up, self.down = nn.Linear(config.hidden, 40), nn.Linear(20, config.hidden)
        self.register_buffer("slopes", torch.linspace(0.5, 2, 20), persistent=False)

    def forward(self, x):
        values, gates = self.up(x).chunk(2, dim=-1)
        return self.down(values * (self.slopes * gates).sigmoid())


def test_an_own_feed_forward_matches_one_cpu_process(tmp_path):
    settings = BRIEF | {"model.ffn_class": f"{__name__}:Gated"}
    on_gpus = train(tmp_path / "gpu", settings, GPU, BF16, layout(pipeline=2, data=2))
    assert [tuple(w.shape) for name, w in on_gpus.last.items() if name.endswith("up.weight")] == [
        (40, 32)
    ] * 3
    assert_same_run(on_gpus, train(tmp_path / "cpu", settings), "bf16")


class Multiples:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return [index * place % 251 for place in range(17)]


class StopAtTwo(megadeep.Callback):
    def on_step(self, trainer, metrics):
        self.device = next(trainer.model.parameters()).device
        if metrics["step"] == 2 and trainer.rank == trainer.config.parallel.pipeline - 1:
            trainer.stop()


def _fit(config):
    callback = StopAtTwo()
    result = megadeep.Trainer(config, callbacks=[callback], dataset=Multiples()).fit()
    print(f"\nresult: {result.step} {callback.device}", flush=True)


def test_the_trainer_takes_a_callback_and_a_dataset(tmp_path):
    on_gpus = small_config(tmp_path / "gpu", BRIEF, GPU, layout(pipeline=2))
    statuses, out, err = as_launched(tmp_path, 2, _fit, on_gpus)
    assert statuses == [0, 0], err
    assert [line for line in out.splitlines() if line.startswith("result")] == [
        "result: 2 cuda:0",
        "result: 2 cuda:1",
    ]
    assert as_launched(tmp_path, 1, _fit, small_config(tmp_path / "cpu", BRIEF), device="cpu")[0] == [0]
    losses = [column(tmp_path / name, "loss") for name in ("gpu", "cpu")]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
