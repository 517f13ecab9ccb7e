"""Mixtures in and out of `transformers`. They have 12 experts, so that 10 sorts before 2 as text."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import megadeep
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates
from megadeep.config.model import ModelConfig
from megadeep.errors import RunError, UserError
from megadeep.export.hf import folding, names, writing
from megadeep.model.experts.losses import router_losses
from megadeep.model.experts.mixture import Mixture
from megadeep.ops.experts.routing import choose
from megadeep.parallel.context.group import ContextGroup
from megadeep.plan.exporting import hf_obstacles, stock_class
from tests.commands import call
from tests.convert.test_import import MODERN as SIZES
from tests.convert.test_import import TOKENS, fit
from tests.convert.test_round_trip import edit, tensors_in
from tests.data.support import bpe_files
from tests.engine.comparison import assert_same_gradients
from tests.experts.support import MODERN, experts, split
from tests.export.support import ask_transformers
from tests.runs import assert_same_bits, in_a_process, train

slow = pytest.mark.slow
ROUTED = SIZES | {"num_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 16}
QWEN = ROUTED | {"moe_intermediate_size": 8, "head_dim": 16, "norm_topk_prob": True}
THEIRS = {
    "mixtral": ("mixtral", ROUTED | {"num_hidden_layers": 1, "router_aux_loss_coef": 0.02}),
    "qwen3_moe": (
        "qwen3_moe",
        QWEN | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
    ),
    "olmoe": ("olmoe", ROUTED),
}
BLOCK = MODERN | {"model.positions": "rope", "model.layers": 2, "model.kv_heads": 2, "model.vocab_size": 270}
BLOCK |= {"train.steps": 2, "train.global_batch": 4, "optimizer.lr": 1e-2, "data.valid": 0}
PRE_LN = {"model.residual": "pre-ln"}


def unsteered(**keys):
    return experts(count=12, active=3, balance="sequence", **keys)


OURS = {
    "MiniMax": unsteered() | {"model.embed_norm": True} | split(2),
    "Mixtral": unsteered(ffn_hidden=8) | PRE_LN,
    "Qwen3Moe": unsteered(normalise=False, dense_layers=1) | PRE_LN | {"model.qk_norm": True},
    "Olmoe": unsteered(normalise=False, ffn_hidden=8) | PRE_LN | {"model.qk_norm": "all-heads"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {name: train(tmp_path_factory.mktemp(name), BLOCK, own) for name, own in OURS.items()}


def export(run, out, dtype=torch.float32):
    return writing.export_hf(Checkpoint(candidates(run.folder)[0]), out, dtype, True, pytest.fail)


@pytest.fixture(scope="module")
def asked(tmp_path_factory, runs):
    """A folder with their models and our exports, and what `transformers` says of each."""
    root, questions = tmp_path_factory.mktemp("mixtures"), {}
    for name, (kind, settings) in THEIRS.items():
        questions[name] = {"ask": "make_with_gradients", "kind": kind, "settings": settings}
    for name, run in runs.items():
        assert export(run, root / name) == f"{name}ForCausalLM; each router and each expert is checked"
        questions[name] = {"ask": "logits"}
    given = {
        name: own | {"folder": root / name, "tokens": TOKENS.tolist()} for name, own in questions.items()
    }
    return root, ask_transformers(given)


def imported(capsys, source, out, *overrides):
    status, _, err = call(capsys, "import", source, out, *overrides)
    assert status == 0, err
    return megadeep.load(out)


def assert_logits(model, logits):
    torch.testing.assert_close(model(TOKENS), torch.tensor(logits), atol=1e-5, rtol=0)


@slow
@pytest.mark.parametrize("name", THEIRS)
def test_one_process_gives_their_logits_and_each_of_their_gradients(capsys, tmp_path, asked, name):
    root, answers = asked
    assert_logits(model := imported(capsys, root / name, tmp_path / "run"), answers[name]["logits"])
    assert any(each.endswith(".gate_up_proj") for each in tensors_in(root / f"{name}, fused"))
    fused = imported(capsys, root / f"{name}, fused", tmp_path / "fused")
    assert_same_bits(fused.named_weights(), model.named_weights())
    F.cross_entropy(model(TOKENS)[:, :-1].mT, TOKENS[:, 1:]).backward()
    for parameter in model.parameters():
        parameter.detach().copy_(0 if parameter.grad is None else parameter.grad)
    theirs = imported(capsys, root / f"{name}, gradients", tmp_path / "gradients")
    assert_same_gradients(model.named_weights(), theirs.named_weights(), 1e-4)


@slow
def test_the_balance_loss_of_one_layer_and_one_sequence_is_theirs(capsys, tmp_path, asked):
    model, inputs = imported(capsys, asked[0] / "mixtral", tmp_path / "run"), []
    (mixture,) = (each for each in model.modules() if isinstance(each, Mixture))
    mixture.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    model(TOKENS[:1])
    logits = inputs[0] @ mixture.router.T
    ((_, ours),) = router_losses(
        logits, choose(logits, 0, 3), TOKENS[:1] >= 0, mixture.config, ContextGroup()
    )
    assert ours.item() == pytest.approx(0.02 * asked[1]["mixtral"]["balance"], rel=1e-5)


@slow
@pytest.mark.parametrize("name", THEIRS)
def test_their_model_comes_back_as_it_went_in(capsys, tmp_path, asked, name):
    imported(capsys, asked[0] / name, tmp_path / "run")
    assert call(capsys, "export", tmp_path / "run", tmp_path / "hf", "--format=hf")[0] == 0
    assert_same_bits(tensors_in(tmp_path / "hf"), tensors_in(asked[0] / name))
    was, now = (json.loads((each / "config.json").read_text()) for each in (asked[0] / name, tmp_path / "hf"))
    keys = (
        "architectures",
        "num_experts_per_tok",
        "router_aux_loss_coef",
        "norm_topk_prob",
        "decoder_sparse_step",
    )
    assert [now.get(key) for key in keys] == [was.get(key) for key in keys]


@slow
def test_an_imported_model_still_fits_its_class_after_training(capsys, tmp_path, asked):
    bpe_files(source := shutil.copytree(asked[0] / "qwen3_moe", tmp_path / "source"))
    (source / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    model = imported(capsys, source, tmp_path / "run", "model.experts.z_loss=0.001")
    assert model.spec.config.experts.balance_weight == pytest.approx(0.001 * 3 / 2)
    in_a_process(fit, tmp_path / "run/config.yaml", ["train.steps=1", "data.valid=0", "run.device=cpu"])
    assert (
        "as Qwen3MoeForCausalLM"
        in call(capsys, "export", tmp_path / "run", tmp_path / "hf", "--format=hf")[1]
    )


@slow
@pytest.mark.parametrize("name", OURS)
def test_our_model_gives_its_logits_there_and_comes_back(capsys, tmp_path, runs, asked, name):
    assert_logits(model := megadeep.load(runs[name].folder), asked[1][name])
    weights = {key: runs[name].last[key] for key in model.named_weights()}  # as the ranks held them
    back = imported(capsys, asked[0] / name, tmp_path / "back")
    torch.testing.assert_close(back.named_weights(), weights, rtol=1e-6, atol=0)
    assert back.spec.config.experts == model.spec.config.experts
    edit(shutil.copytree(asked[0] / name, tmp_path / "bare") / "config.json", megadeep=None)
    assert_logits(imported(capsys, tmp_path / "bare", tmp_path / "plain"), asked[1][name])


@slow
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("olmoe", {"clip_qkv": 8.0}, "cannot express clip_qkv=8.0"),
        (
            "olmoe",
            {"num_experts_per_tok": 13},
            "num_experts_per_tok=13; it takes a whole number from 1 to 12",
        ),
        ("olmoe", {"num_experts": 12, "num_local_experts": 8}, "differ in config.json"),
        ("olmoe, fused", {"intermediate_size": 8}, "but its config gives [8, 32]"),
        ("qwen3_moe", {"mlp_only_layers": [3]}, "cannot express mlp_only_layers=[3]"),
        ("qwen3_moe", {"mlp_only_layers": []}, "lacks the tensor model.layers.1.mlp.gate.weight"),
        ("mixtral", {"sliding_window": 0}, "sliding_window=0"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(capsys, tmp_path, asked, name, change, message):
    edit(shutil.copytree(asked[0] / name, tmp_path / "source") / "config.json", **change)
    status, _, err = call(capsys, "import", tmp_path / "source", tmp_path / "run", "data.seq_len=32")
    assert (status, message in err, (tmp_path / "run").exists()) == (2, True, False), err


@slow
def test_import_names_router_jitter_and_a_missing_expert(capsys, tmp_path, asked):
    edit(shutil.copytree(asked[0] / "Mixtral", tmp_path / "source") / "config.json", router_jitter_noise=0.1)
    status, _, err = call(capsys, "import", tmp_path / "source", tmp_path / "run")
    assert (status, "without router_jitter_noise=0.1" in err) == (0, True)
    tensors = load_file(file := tmp_path / "source/model.safetensors")
    save_file({name: each for name, each in tensors.items() if ".experts.11." not in name}, file)
    assert "experts.11.w3.weight, which" in call(capsys, "import", tmp_path / "source", tmp_path / "other")[2]


def _in_the_order_of_text(monkeypatch):
    order, renamed = sorted(range(12), key=str), names.renamed

    def misordered(model_type, tensor, layers):
        return renamed(model_type, tensor._replace(expert=tensor.expert and order[tensor.expert]), layers)

    monkeypatch.setattr(names, "renamed", misordered)


def _with_gate_and_up_swapped(monkeypatch):
    table = names.MIXTURES["minimax"]
    monkeypatch.setitem(
        names.MIXTURES, "minimax", table | {"ffn.up": table["ffn.gate"], "ffn.gate": table["ffn.up"]}
    )


def _without_the_gates_scale(monkeypatch):
    monkeypatch.setattr(folding, "gate_factor", lambda *_: 1.0)


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("plant", "expert"),
    [(_in_the_order_of_text, 2), (_with_gate_and_up_swapped, 0), (_without_the_gates_scale, 0)],
)
def test_a_planted_bug_fails_the_exports_check(monkeypatch, tmp_path, runs, plant, expert, dtype):
    plant(monkeypatch)
    with pytest.raises(RunError, match=f"expert {expert} of layer 0 differs"):
        export(runs["MiniMax"], tmp_path / "out", dtype)
    assert list(tmp_path.iterdir()) == []


@slow
def test_an_import_that_misorders_the_experts_is_noticed(capsys, monkeypatch, tmp_path, asked):
    _in_the_order_of_text(monkeypatch)
    model = imported(capsys, asked[0] / "olmoe", tmp_path / "run")
    with pytest.raises(AssertionError, match="not close"):
        assert_logits(model, asked[1]["olmoe"]["logits"])


def _save_only_the_first_expert_rank(trainer):
    for shard in trainer.engine.optimizer_shards:
        if trainer.rank == 1 and any(each.tensor.expert for each, _ in shard.shards):
            object.__setattr__(shard, "primary", False)


@slow
def test_a_save_that_omits_an_expert_ranks_shards_is_noticed(tmp_path):
    run = train(tmp_path / "run", BLOCK, OURS["MiniMax"], before=_save_only_the_first_expert_rank)
    with pytest.raises(UserError, match=r"lacks decoder.layers.0.ffn.experts.6.up.weight"):
        export(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def changed(run, out, role, change):
    model = megadeep.load(run.folder)
    for shard, flat in model.flat_weights():
        if shard.tensor.role == role:
            change(flat.view(shard.shape))
    return Checkpoint(megadeep.save(model, out))


@slow
def test_routes_that_bf16_flips_pass_the_check(tmp_path, runs):
    tied = changed(runs["Mixtral"], tmp_path / "tied", "router", lambda rows: rows.mul_(1e-4).add_(0.3))
    assert "each expert is checked" in writing.export_hf(
        tied, tmp_path / "out", torch.bfloat16, True, pytest.fail
    )


@slow
def test_a_balance_bias_is_judged_by_its_values(capsys, tmp_path, runs):
    steered = changed(runs["MiniMax"], tmp_path / "steered", "balance", lambda bias: bias[10:].fill_(0.5))
    with pytest.raises(UserError, match=r"MiniMax.*balance=bias\. --custom-code.*balance=sequence"):
        writing.export_hf(steered, tmp_path / "out", torch.float32, True, pytest.fail)
    untrained = train(tmp_path / "run", BLOCK, PRE_LN, experts(), {"train.steps": 0})
    assert export(untrained, tmp_path / "out").startswith("Mixtral")
    assert imported(capsys, tmp_path / "out", tmp_path / "back").spec.config.experts.balance == "bias"


@pytest.mark.parametrize(
    ("model", "keys", "obstacles"),
    [
        ({}, {"balance": "bias"}, ["model.experts.balance=bias"]),
        ({}, {"shared": 1, "scores": "sigmoid"}, ["model.experts.scores=sigmoid", "model.experts.shared=1"]),
        ({}, {"active": 1}, ["model.experts.normalise=false"]),
        ({}, {"every": 2}, ["model.experts.every=2"]),
        ({"residual": "pre-ln", "qk_norm": True}, {"every": 2}, []),
        ({"residual": "post-ln", "arch": "encoder"}, {}, None),
    ],
)
def test_the_config_predicts_the_class(model, keys, obstacles):
    block = {"layers": 4, "hidden": 32, "bias": False, "embed_norm": True}
    if obstacles is not None:
        block |= {"positions": "rope", "activation": "swiglu", "norm": "rmsnorm"}
    config = ModelConfig(**block, **model, experts={"count": 4, "active": 2, "balance": "none"} | keys)
    assert hf_obstacles(config) == (["model.experts"] if obstacles is None else obstacles)
    assert (stock_class(config) is not None) == (obstacles == [])
