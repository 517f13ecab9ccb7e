"""Attention stays on a fused back end, and the log says which."""

import json
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from megadeep.cli.main import main
from megadeep.errors import UserError
from megadeep.ops.attention import Heads, Pattern, attention
from megadeep.runtime.compute import ComputeRequest, compute_for
from megadeep.runtime.launch import Launch
from megadeep.runtime.torch_settings import torch_settings
from megadeep.world import World
from tests import standin
from tests.commands import logged_steps
from tests.engine.comparison import assert_same_run
from tests.gpu.support import BF16, BRIEF, GPU, Counted, as_launched, standin_only
from tests.ranks import on_ranks
from tests.runs import small_config, train

pytestmark = standin_only


def _record_back_ends(path, trainer):
    attend = F.scaled_dot_product_attention

    def recorded(*args, **options):
        with standin.counted() as counts:
            out = attend(*args, **options)
        with open(path, "a") as file:
            print(*counts["attention"], file=file)
        return out

    F.scaled_dot_product_attention = recorded


@pytest.mark.parametrize(
    ("gpu", "precision", "masked", "fused"),
    [
        ("A100", "bf16", True, {"efficient"}),
        ("A100", "bf16", False, {"flash"}),
        ("H100", "bf16", True, {"efficient", "cudnn"}),
        ("H100", "fp32", False, {"efficient"}),
    ],
)
def test_grouped_queries_never_take_unfused_attention(tmp_path, monkeypatch, gpu, precision, masked, fused):
    monkeypatch.setenv("STANDIN_GPU", gpu)
    settings = {"model.kv_heads": 2, "model.arch": "encoder" if masked else "decoder"}
    settings |= {"train.precision": precision, "train.steps": 1, "train.micro_batch": 12}
    run = train(tmp_path / "run", BRIEF, GPU, settings, before=partial(_record_back_ends, tmp_path / "used"))
    (used,) = set((tmp_path / "used").read_text().split())
    assert used in fused
    assert re.search(rf"^attention: .*{used}", run.output, re.MULTILINE | re.IGNORECASE), run.output
    assert "TF32" in run.output


GROUPED = BRIEF | GPU | BF16 | {"model.kv_heads": 2, "train.steps": 2, "train.micro_batch": 12}
ON_CPU = {"run.device": "cpu", "train.precision": "fp32"}
DOCUMENTS = {"model.attend_across_documents": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "choice", "settings", "counted", "logged"),
    [
        ("H100", "flash", {}, "flash", "FlashAttention (causal)"),
        ("H100", "efficient", {}, "efficient", "memory-efficient (causal)"),
        ("A100", "cudnn", {}, "cudnn", "cuDNN (causal)"),
        ("H100", "flash", DOCUMENTS, "varlen", "FlashAttention (variable-length)"),
        ("H100", "cudnn", DOCUMENTS, "cudnn", "cuDNN (masked)"),
        ("H100", "efficient", {"model.arch": "encoder"}, "efficient", "memory-efficient (masked)"),
    ],
)
def test_the_chosen_kernel_is_the_only_one(tmp_path, monkeypatch, gpu, choice, settings, counted, logged):
    monkeypatch.setenv("STANDIN_GPU", gpu)
    run = train(
        tmp_path / "chosen", GROUPED, settings, {"run.attention": choice}, callbacks=[Counted("attention")]
    )
    assert run.column("attention") == [[counted]] * 2
    assert f"attention: {logged}; self-check passed" in run.output
    assert_same_run(run, train(tmp_path / "cpu", GROUPED, settings, ON_CPU), "bf16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "settings"),
    [
        ("flash", {"train.precision": "fp32"}),
        ("flash", {"model.arch": "encoder"}),
        ("flash", {"model.arch": "encoder", "data.seq_len": 64}),
        ("cudnn", {"train.deterministic": True}),
        ("cudnn", DOCUMENTS | {"data.seq_len": 64}),
        ("flash", {"phases": [{"after_step": 1, "set": {"train.precision": "fp32"}}]}),
    ],
)
def test_a_kernel_that_cannot_run_the_model_is_refused_before_any_step(tmp_path, choice, settings):
    with pytest.raises(UserError, match=f"run.attention={choice} cannot run this model's"):
        train(tmp_path, GROUPED, settings, {"run.attention": choice})
    assert logged_steps(tmp_path) == 0


def test_a_kernel_cannot_be_chosen_on_a_cpu(tmp_path):
    with pytest.raises(UserError, match=r"run\.attention would have no effect: it needs a GPU"):
        small_config(tmp_path, {"run.attention": "flash"})
    if not torch.cuda.is_available():
        request, model = ComputeRequest("auto", "auto", attention="flash"), small_config(tmp_path).model
        with pytest.raises(UserError, match="flash needs a GPU"):
            compute_for(request, model, 16, Launch(), World(), print)


def _compilations(world):
    """For each: whether FlashAttention was on, and the tag of the cache on disk."""
    seen = []

    def backend(graph, inputs):
        seen.append((torch.backends.cuda.flash_sdp_enabled(), torch.compiler.config.cache_key_tag))
        return graph

    attend = torch.compile(attention, backend=backend, fullgraph=True)
    qkv = torch.randn(16, 64, dtype=torch.bfloat16, device="cuda")
    for choice in ("auto", "efficient", "flash", "auto"):
        with torch_settings(False, choice):
            attend(qkv, None, Heads(4, 2, 8), Pattern(2, None, True))
    return seen


@pytest.mark.slow
def test_a_graph_compiled_for_one_kernel_never_serves_another():
    flash, tags = zip(*on_ranks(1, _compilations, device="cuda")[0], strict=True)
    assert (flash, len(set(tags))) == ((True, False, True, True), 3)


def _counted_command(words):
    with standin.counted() as counts, pytest.raises(SystemExit) as ended:
        main([str(word) for word in words])
    print(json.dumps([ended.value.code, counts["attention"]]), flush=True)


@pytest.mark.slow
def test_generation_never_uses_cudnn_and_eval_uses_what_it_is_told(tmp_path):
    def kernels(*words):
        _, out, err = as_launched(tmp_path, 1, _counted_command, words)
        status, counts = json.loads(out.splitlines()[-1])
        assert status == 0, err
        return set(counts)

    run = train(tmp_path / "run", GROUPED, {"run.attention": "cudnn"}).folder
    generate = "generate", run, "--device=cuda", "--max-new-tokens=4", "--prompt=A class"
    assert kernels(*generate) == {"flash"}
    assert kernels(*generate, "--prompt=A") == {"flash", "efficient"}  # Uneven prompts need a mask.
    assert kernels("eval", run, "run.attention=efficient") == {"efficient"}
