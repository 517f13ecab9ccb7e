"""The data ranks' transfers run behind the passes, and change no bit by that."""

from pathlib import Path

import pytest
import torch

from megadeep.checkpoint.rank_file import RankFile
from tests import standin
from tests.engine.test_families import PAIRS
from tests.engine.test_own_layers import OWN
from tests.gpu.support import BF16, GPU, standin_only
from tests.ranks import on_ranks
from tests.runs import assert_same_bits, build_phase, layout, small_config, train

BRIEF = {"train.steps": 2, "train.micro_batch": 3, "model.layers": 4, "data.valid_samples": 6}
PIPELINE = layout(pipeline=2, data=2)


def _refuse_late_gradients(job):
    """On a CPU, a transfer may still pick up what is added after its start."""
    replicas = job.engine.replicas
    start = replicas.start_reduction

    def start_and_remember(held):
        wait, sent = start(held), held.gradients.clone()

        def check():
            assert torch.equal(held.gradients, sent), f"{held.buffer.key} was sent before it was final"
            wait()

        return check

    vars(replicas)["start_reduction"] = start_and_remember


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            PIPELINE | {"parallel.schedule": "zero-bubble", "model.tie_embeddings": False}, id="zero-bubble"
        ),
        pytest.param(PIPELINE | {"run.kernels": "torch", "model.residual": "pre-ln"}, id="autograd"),
        pytest.param(PAIRS | layout(data=2) | {"parallel.recompute": 2}, id="pairs"),
        pytest.param(OWN | layout(data=2) | BF16 | {"optimizer.name": "muon"}, id="own layers"),
    ],
)
def test_a_bucket_is_final_when_it_is_sent_and_the_overlap_changes_no_bit(tmp_path, settings):
    on = train(tmp_path / "on", settings, BRIEF, before=_refuse_late_gradients)
    off = train(tmp_path / "off", settings, BRIEF, {"parallel.overlap": False})
    assert_same_bits(on.last, off.last)
    assert_same_bits(on.parameters, off.parameters)


def _events_of_a_step(world, config):
    """With the bytes of each transfer that starts or is waited for."""
    job, events = build_phase(world, config), []
    engine = job.engine

    def noting(name, start):
        def start_noted(held):
            wait = start(held)
            events.append((name, held.gradients.nbytes))
            return lambda: (events.append((f"end {name}", held.gradients.nbytes)), wait())

        return start_noted

    vars(engine.replicas).update(
        start_reduction=noting("reduce", engine.replicas.start_reduction),
        start_gather=noting("gather", engine.replicas.start_gather),
    )
    engine.step(job.batches.for_step(1, 0), 1e-3)
    events.clear()

    def note_passes(module, inputs, output):
        events.append(("first layer forward", 0))
        output.exact.register_hook(lambda _: events.append(("first layer backward", 0)))

    engine.stage.blocks()["decoder", 0].attn.register_forward_hook(note_passes)
    engine.step(job.batches.for_step(2, 12), 1e-3)
    engine.overlap.await_weights()
    return events


def test_most_bytes_leave_during_the_last_backward_pass_and_arrive_during_the_next_forward_pass(tmp_path):
    config = small_config(tmp_path, layout(data=2), {"model.layers": 20, "train.micro_batch": 3})
    events, _ = on_ranks(2, _events_of_a_step, config)
    names = [name for name, _ in events]
    last_backward = len(names) - 1 - names[::-1].index("first layer backward")

    def bytes_of(wanted, start=0, stop=None):
        return sum(size for name, size in events[start:stop] if name == wanted)

    assert names.count("first layer backward") == 2
    assert bytes_of("reduce", names.index("first layer backward"), last_backward) >= 0.8 * bytes_of("reduce")
    assert not bytes_of("end reduce", stop=last_backward)
    assert bytes_of("end gather", names.index("first layer forward"), last_backward) >= 0.8 * bytes_of(
        "gather"
    )


def _counts_of_a_step(world, config):
    job = build_phase(world, config)
    job.engine.step(job.batches.for_step(1, 0), 1e-3)
    with standin.counted() as counts:
        job.engine.step(job.batches.for_step(2, 12), 1e-3)
    file = RankFile(world.rank, job.engine.optimizer_shards)
    file.reserve_copy()
    with standin.counted() as saving:
        snapshot = file.snapshot()
    folder = Path(config.run.dir)
    assert file.write(folder / "copy", snapshot) == file.write(
        folder / "live", file.live
    )  # with the checksums
    return counts, saving, sum(map(torch.numel, job.engine.stage.parameters()))


@pytest.mark.slow
@standin_only
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_on_stand_in_gpus_a_step_waits_once_and_sends_6_bytes_a_parameter(tmp_path, optimizer):
    settings = {"optimizer.name": optimizer, "model.hidden": 128, "model.layers": 8, "train.micro_batch": 3}
    config = small_config(tmp_path, GPU, BF16, layout(data=2), settings)
    for name in ("copy", "live"):
        (tmp_path / name).mkdir()
    for counts, saving, parameters in on_ranks(2, _counts_of_a_step, config, device="cuda"):
        assert counts["sync"].total() == 1 and not counts["gloo"]
        assert saving["sync"].total() == 1
        # Of two ranks, each sends half. The token table and the norms are gathered in fp32.
        exchanged = counts["sent"].pop("alltoall_base", 0)
        assert 6 <= counts["sent"].total() / (parameters / 2) <= 6.2
        # Muon adds the half of each layer's `up` that lies on the other rank: there and back, in bf16.
        assert exchanged == (optimizer == "muon") * 8 * (4 * 128 * 128 // 2) * 2
