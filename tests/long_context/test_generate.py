"""Generating beyond a sliding window, with a cache that holds no more than the window."""

import json

import pytest
import torch

from megadeep.model.cache import Cache
from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.stage import Inputs, Stage
from megadeep.ops.backends import backend_for
from megadeep.parallel.shard import slots_of
from tests.commands import call
from tests.gpu.support import command_on_gpus
from tests.inference.test_generate import MODERN
from tests.model.models import END, PAD, random_model
from tests.model.reference import Reference
from tests.ranks import on_ranks
from tests.trained import trained

NEW_TOKENS = 12
ROTARY = {"positions": "rope", "kv_heads": 2}
MODELS = {
    "all layers": {"window": 4},
    "one token": ROTARY | {"window": 1},
    "two tokens, some layers": ROTARY | {"window": 2, "full_attention_every": 2},
    "documents": ROTARY | {"window": 6, "full_attention_first": 1, "attend_across_documents": False},
    "pairs": {"window": 3, "arch": "encoder-decoder"},
}
# The prompts end before, at and beyond the windows.
LENGTHS = [(1,), (4, 4), (20, 20), (1, 3), (9, 1, 5)]


def stage_of(model, device, kernels, dtype):
    runtime = Runtime(dtype=dtype, backend=backend_for(device, kernels))
    stage = Stage(model.spec, plan_stages(model.spec, 1), runtime)
    for slot, given in zip(slots_of(stage), slots_of(model.stage), strict=True):
        weight = getattr(given.module, given.attribute).detach()
        flat = (weight.t() if slot.shards[0].column_major else weight).flatten()
        slot.bind(flat.to(device, dtype if slot.parameter_group.low_precision else None))
    return stage.eval()


def cached_logits(stage, rows, source, device):
    """[rows, NEW_TOKENS, vocabulary], if each row's last tokens come one at a time."""
    longest = max(map(len, rows))
    padding = torch.tensor([[longest - len(row)] for row in rows])
    tokens = torch.tensor([[0] * (longest - len(row)) + row for row in rows]).to(device)
    cache, found = Cache(longest, len(rows), padding.to(device) if padding.any() else None), []
    for length in range(longest + 1 - NEW_TOKENS, longest + 1):
        inputs = Inputs(tokens[:, :length].contiguous(), None if source is None else source.to(device))
        last = stage(inputs, cache=cache).unflatten(0, (len(rows), -1))[:, -1].contiguous()
        found.append(stage.head.logits(last).cpu())
        cache.length = length
    return torch.stack(found, dim=1)


@torch.no_grad()
def _largest_error(world, name, lengths, device_type, kernels, dtype):
    """Against float64 equations that read each row whole and alone, as a share of the largest logit."""
    device = torch.device("cuda", 0) if device_type == "cuda" else torch.device("cpu")
    generator = torch.Generator().manual_seed(0)
    model, errors = random_model(seq_len=320, hidden=32, **MODELS[name]), []
    stage, reference = (
        stage_of(model, device, kernels, dtype),
        Reference(model.spec.config, model.named_weights(), END, PAD),
    )
    for prompts in lengths:
        rows = [torch.randint(END, (n + NEW_TOKENS - 1,), generator=generator) for n in prompts]
        for row in rows:
            row[2::9] = END
        source = torch.randint(END, (len(rows), 7), generator=generator) if name == "pairs" else None
        found = cached_logits(stage, [row.tolist() for row in rows], source, device)
        for number, row in enumerate(rows):
            given = (row[None],) if source is None else (row[None], source[number, None])
            want = reference.logits(*given)[0, -NEW_TOKENS:]
            errors.append(float((found[number] - want).abs().max() / want.abs().max()))
    return torch.tensor(errors).max().item()


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize("name", MODELS)
def test_cached_steps_equal_float64_equations(name, kernels):
    assert _largest_error(None, name, [*LENGTHS, (300, 7)], "cpu", kernels, torch.float32) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one token", "documents", "pairs"])
def test_cached_steps_in_bf16_on_a_gpu(name):
    [error] = on_ranks(1, _largest_error, name, LENGTHS[2:], "cuda", "native", torch.bfloat16, device="cuda")
    assert error < 2**-5


@pytest.mark.parametrize("steps", [1, NEW_TOKENS])
def test_the_caches_memory_stays_at_the_window(steps):
    model = random_model(seq_len=320, window=4, full_attention_every=3)
    tokens, cache = torch.randint(END, (2, 300)), Cache(300, 2)
    with torch.no_grad():
        for length in range(200, 200 + steps):
            model.stage(Inputs(tokens[:, :length]), cache=cache)
            cache.length = length
    bytes_of_a_token = 2 * 2 * model.spec.config.key_width * 4
    *windowed, full = (kept.untyped_storage().nbytes() / bytes_of_a_token for kept in cache._kept.values())
    assert (len(windowed), max(windowed) <= 4, full) == (2, True, 300)


WINDOWED = MODERN | {"model.window": 5, "model.full_attention_every": 3}
WINDOWED |= {"model.attend_across_documents": False}
PROMPTS = ["--prompt=A clss", "--prompt=x", "--prompt=th fr sttmnt s", "--json"]


def ids_in(out):
    return [each["ids"] for each in json.loads(out)]


@pytest.mark.slow
def test_the_command_writes_one_text_with_any_batch_and_without_the_cache(capsys, tmp_path_factory):
    words = "generate", trained(tmp_path_factory, "decoder", WINDOWED), *PROMPTS, "--max-new-tokens=40"
    first, *others = (
        ids_in(call(capsys, *words, *more)[1]) for more in ([], ["--no-cache"], ["--batch-size=1"])
    )
    assert (others, max(map(len, first))) == ([first] * 2, 40)


@pytest.mark.slow
def test_the_command_draws_the_same_tokens_on_a_gpu(capsys, tmp_path, tmp_path_factory):
    words = "generate", trained(tmp_path_factory, "decoder", WINDOWED), *PROMPTS, "--max-new-tokens=10"
    statuses, out, err = command_on_gpus(tmp_path, 1, *words, "--device=cuda", "--precision=fp32")
    assert statuses == [0], err
    assert ids_in(out) == ids_in(call(capsys, *words, "--device=cpu", "--no-cache")[1])
