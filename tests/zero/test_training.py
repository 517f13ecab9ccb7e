"""ZeRO's stages and offload give one process's steps, and may change at a resume."""

import shutil

import pytest

from tests.engine.test_families import PAIRS
from tests.engine.test_own_layers import OWN
from tests.engine.test_random_configs import assert_same_steps, record_only_the_first_phase
from tests.gpu.support import BF16, GPU, standin_only
from tests.runs import assert_same_bits, layout, lines, train

BRIEF = {"train.steps": 4, "train.micro_batch": 2, "model.layers": 5, "data.valid_samples": 4}
MUON = {"optimizer.name": "muon", "model.tie_embeddings": False}
EXPERTS = {"model.experts": {"count": 4, "active": 2, "shared": 1, "every": 2}}
FROZEN = {"train.freeze": ["*.layers.1.*", "*.layers.3.attn.k*"]}
ZERO_BUBBLE = {"parallel.schedule": "zero-bubble"}


def zero(stage, offload=False, ranks=None):
    return {"parallel.zero": stage, "parallel.offload": offload, "parallel.zero_ranks": ranks}


def case(name, model, first, second, slow=True):
    on_gpu = GPU.items() <= first.items() or GPU.items() <= second.items()
    marks = [pytest.mark.slow] * slow + [standin_only] * on_gpu
    return pytest.param(BRIEF | model, first, second, id=name, marks=marks)


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        case("plain", {}, layout(data=2) | zero(3), zero(1, offload=True), slow=False),
        case("Muon", MUON | FROZEN, layout(data=2) | zero(3) | GPU, layout(data=2) | zero(2, True) | GPU),
        case(
            "experts",
            MUON | EXPERTS,
            layout(data=4) | zero(3) | {"parallel.expert": 2, "train.micro_batch": 1},
            layout(tensor=2, data=2) | zero(3, True) | {"parallel.expert": 2} | GPU,
        ),
        case(
            "streams",
            {"model.streams": 2, "model.residual": "deepnorm"} | FROZEN,
            layout(pipeline=2, data=2) | zero(3) | ZERO_BUBBLE | GPU,
            layout(data=2) | zero(3, ranks=2) | {"parallel.context": 2, "parallel.recompute": 2},
        ),
        case(
            "own layers",
            OWN | MUON,
            layout(tensor=2, data=2) | zero(2, True, ranks=1) | ZERO_BUBBLE,
            layout(data=3)
            | zero(3)
            | {"run.kernels": "torch", "parallel.overlap": False, "train.micro_batch": 2},
        ),
        case(
            "pairs",
            PAIRS,
            layout(pipeline=2, data=2) | zero(3) | {"parallel.schedule": "dualpipev", "train.micro_batch": 1},
            layout(data=4) | zero(1, ranks=2) | {"train.micro_batch": 3} | GPU,
        ),
    ],
)
def test_it_gives_one_processes_steps_across_a_resume(tmp_path, model, first, second):
    half = {"train.stop_after": 2}
    split = train(tmp_path / "split", model, first, half)
    assert_same_steps(split, one := train(tmp_path / "one", model, half), slice(2))
    layers = (lines(run.folder / "layers.jsonl")[-5:] for run in (split, one))
    for found, want in zip(*layers, strict=True):
        for signal in ("grad_norm", "update_ratio"):
            assert found[signal] == pytest.approx(want[signal], rel=1e-2)
    shutil.copytree(split.folder, tmp_path / "copy")
    resumed = train(split.folder, model, second, before=record_only_the_first_phase)
    assert_same_bits({name: resumed.first[name] for name in split.parameters}, split.parameters)
    single = train(tmp_path / "copy", model, before=record_only_the_first_phase)
    assert_same_steps(resumed, single, slice(2, 4))


@pytest.mark.slow
@standin_only
def test_stage_3_offload_and_cuda_graphs_change_no_bit_of_stage_2(tmp_path):
    shared = BRIEF, MUON, BF16, GPU, layout(pipeline=2, data=2), ZERO_BUBBLE, {"monitor.layers_every": 3}
    want = train(tmp_path / "2", *shared, zero(2))
    graphs = {"train.cuda_graphs": True}
    for number, settings in enumerate([zero(3, offload=True), zero(3) | graphs]):
        found = train(tmp_path / f"other {number}", *shared, settings)
        assert_same_bits(found.last, want.last)
        assert_same_bits(found.parameters, want.parameters)
    assert "a replay matches the eager pass" in found.output
