"""Packed documents take variable-length attention on a GPU, and the maths stays that of the dense mask."""

import json
import random
from functools import partial

import pytest
import torch

from megadeep.model.documents import document_offsets, document_slots
from megadeep.model.stage import Inputs, Stage
from megadeep.ops import compat
from megadeep.ops.attention import Heads
from megadeep.ops.self_check.attention import check_offset_attention
from tests import standin
from tests.engine.comparison import assert_same_run
from tests.gpu.support import BF16, BRIEF, GPU, standin_only
from tests.model.models import random_model
from tests.ranks import on_ranks
from tests.runs import build_phase, layout, small_config, train

SEPARATE = {"model.attend_across_documents": False, "model.kv_heads": 2, "model.positions": "rope"}


@pytest.mark.parametrize("arch", ["decoder", "encoder"])
def test_the_offsets_hold_every_document_in_a_size_that_few_batches_change(arch):
    spec, sizes = random_model(arch=arch, attend_across_documents=False).spec, set()
    end, other = spec.vocabulary.end_id, 5
    for seed in range(60):
        draw = random.Random(seed)
        batch, length, share = draw.randint(1, 4), draw.randint(1, 40), draw.choice([0, 0.1, 0.5, 1])
        flat = [end if draw.random() < share else other for _ in range(batch * length)]
        opens = flat if arch == "decoder" else [None, *flat]
        starts = [row for row in range(len(flat)) if row % length == 0 or opens[row] == end]
        tokens = torch.tensor(flat).view(batch, length)
        slots = document_slots([tokens[:1], tokens, tokens[:, :1]], spec)
        assert len(starts) <= slots < max(17, 4 * len(starts))
        unused = [len(flat)] * (slots + 1 - len(starts))
        assert document_offsets(tokens, slots, spec).tolist() == starts + unused
        sizes.add(slots)
    assert sizes == {16, 64, 256}


def _routes_and_errors(world, folder, arch):
    """For a batch without and with padding: the kernels, and how far the result is from the mask's."""
    job = build_phase(world, small_config(folder, GPU, BF16, SEPARATE, {"model.arch": arch}))
    stage, vocabulary, found = job.engine.stage, job.engine.spec.vocabulary, []
    tokens = torch.randint(200, (3, 16), generator=torch.Generator().manual_seed(0))
    tokens[0, 4:6] = tokens[1, 0] = tokens[1, 15] = tokens[2, 9] = vocabulary.end_id
    for last in (7, vocabulary.pad_id or 8):
        tokens[2, 15], stage.document_slots = last, None
        with standin.counted() as counts:
            out = stage(Inputs(tokens.cuda()))
        stage.document_slots = 0
        found.append((set(counts["attention"]), (out - stage(Inputs(tokens.cuda()))).abs().max().item()))
    return found


@standin_only
@pytest.mark.slow
@pytest.mark.parametrize(("arch", "padded_route"), [("decoder", "varlen"), ("encoder", "efficient")])
def test_only_an_encoders_padding_takes_the_mask(tmp_path, monkeypatch, arch, padded_route):
    monkeypatch.setenv("STANDIN_GPU", "A100")
    ((plain, padded),) = on_ranks(1, _routes_and_errors, tmp_path, arch, device="cuda")
    assert (plain[0], padded[0]) == ({"varlen"}, {padded_route})
    assert max(plain[1], padded[1]) <= 2**-5  # one step of bf16 at the stream's largest values


def _record_training_passes(folder, trainer):
    forward = Stage.forward

    def recorded(*args, **options):
        with standin.counted() as counts:
            out = forward(*args, **options)
        if torch.is_grad_enabled():
            with open(folder / "passes", "a") as file:
                print(json.dumps([list(counts["attention"]), list(counts["sync"])]), file=file)
        return out

    Stage.forward = recorded


@pytest.fixture(scope="module")
def masked_on_cpu(tmp_path_factory, documents):
    return train(tmp_path_factory.mktemp("cpu"), BRIEF, SEPARATE, {"data.train": documents})


@standin_only
@pytest.mark.slow
def test_no_stage_waits_for_its_gpu_and_the_log_names_the_route(tmp_path, documents, masked_on_cpu):
    settings = BRIEF | SEPARATE | GPU | BF16 | layout(tensor=2, pipeline=3) | {"data.train": documents}
    run = train(tmp_path / "run", settings, before=partial(_record_training_passes, tmp_path))
    assert "FlashAttention (variable-length); self-check passed" in run.output
    assert set((tmp_path / "passes").read_text().splitlines()) == {'[["varlen"], []]'}
    assert_same_run(run, masked_on_cpu, "bf16")


@pytest.mark.slow
def test_compiled_layers_take_the_offsets(tmp_path, documents, masked_on_cpu):
    run = train(tmp_path, BRIEF, SEPARATE, GPU, BF16, {"data.train": documents, "train.compile": True})
    assert_same_run(run, masked_on_cpu, "bf16")


def _check_sound_and_faulty(world):
    check, sound = partial(check_offset_attention, torch.device("cuda", 0)), compat.variable_length_attention
    found = [check(torch.bfloat16, Heads(4, 2, 16), 32, causal).mismatch for causal in (False, True)]
    compat.variable_length_attention = lambda q, k, v, offsets, *rest: sound(
        q, k, v, offsets._replace(queries=offsets.queries // 32 * 32, keys=offsets.keys // 32 * 32), *rest
    )
    return found, check(torch.bfloat16, Heads(4, 2, 16), 32, True).mismatch


@pytest.mark.slow
def test_the_self_check_sees_attention_across_documents():
    ((sound, faulty),) = on_ranks(1, _check_sound_and_faulty, device="cuda")
    assert sound == ["", ""] and "the output is off" in faulty
