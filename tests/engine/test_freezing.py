"""`train.freeze` and `optimizer.groups`."""

import json
import re
from fnmatch import fnmatchcase

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import megadeep
from megadeep.checkpoint.reader import Checkpoint
from megadeep.convert.grow import Growth, grow
from megadeep.data import open_data
from megadeep.errors import UserError
from megadeep.model.spec import VocabularySpec
from megadeep.optim.patterns import check_patterns
from megadeep.plan.summary import spec_of
from tests.commands import call
from tests.engine.comparison import assert_same_run
from tests.engine.test_families import CASES
from tests.engine.test_updates import loss_of
from tests.gpu.support import BF16, GPU
from tests.gpu.test_cuda_graphs import GRAPHS, assert_same_results, verdicts
from tests.model.reference import Reference
from tests.ranks import on_ranks
from tests.runs import (
    assert_same_bits,
    build_phase,
    layout,
    lines,
    multipliers_by_name,
    small_config,
    train,
)

# The tied table, a whole first stage, parts of packed weights and biases, and what the fused kernels write.
PATTERNS = ["embed.*", "*.positions.*", "*.layers.[01].*", "*.2.attn.k.*", "*.2.ffn.gate.weight"]
PATTERNS += ["*.2.attn_norm.weight", "*.2.attn.out.bias", "*.2.ffn.up.bias", "*.3.ffn_norm.bias"]
PATTERNS += ["*.3.attn.?.weight", "*.3.ffn.[ug]*.bias", "*.3.ffn.down.weight"]
SHAPE = {"model.layers": 4, "model.activation": "swiglu", "model.tie_embeddings": True, "train.steps": 4}
SHAPE |= {"model.positions": "learned", "train.micro_batch": 3, "optimizer.weight_decay": 0.5}
FROZEN = SHAPE | {"train.freeze": PATTERNS}
GROUPS = [{"match": "*.ffn.*", "lr_scale": 3}, {"match": "*.3.ffn*", "lr_scale": 0.5, "weight_decay": 2}]
ZERO_BUBBLE = layout(pipeline=2, data=2) | {"parallel.schedule": "zero-bubble"}


def is_frozen(name, patterns=PATTERNS):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def assert_frozen(run, last=None, patterns=PATTERNS):
    """Frozen tensors have kept their bits and have no state, and all others have moved."""
    last = last or run.last
    for name in run.parameters:
        frozen = is_frozen(name, patterns)
        assert torch.equal(last[name], run.first[name]) == frozen, name
        assert any(other.startswith(f"{name}.") for other in last) == (name in run.gradients) != frozen, name


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one"), FROZEN, {"optimizer.groups": GROUPS})


def test_frozen_tensors_keep_their_bits_and_their_layers_signal_no_change(single):
    assert_frozen(single)
    for line in lines(single.folder / "layers.jsonl"):
        assert (line["grad_norm"] == 0) == (line["update_ratio"] == 0) == (line["layer"] < 2)
    assert all(parameter.requires_grad for parameter in megadeep.load(single.folder).parameters())


@pytest.mark.slow
def test_freezing_thawing_and_groups_match_torchs_adamw(tmp_path):
    """Layer 3 is frozen for steps 3 and 4, and the others until step 2. The last resume is within a phase."""
    later = [["*.3.*"], []]
    phases = [{"after_step": 2 * n, "set": {"train.freeze": each}} for n, each in enumerate(later, start=1)]
    settings = FROZEN | {"optimizer.groups": GROUPS, "phases": phases, "model.dropout": 0.0, "train.steps": 6}
    config = small_config(tmp_path, settings)
    train(tmp_path, settings, {"train.stop_after": 0})
    first = megadeep.load(tmp_path).named_weights()
    train(tmp_path, settings, layout(data=2), {"train.stop_after": 5})
    last = train(tmp_path, settings).last

    data, reference = open_data(config.data, config.run.seed, None), Reference(config.model, first)
    groups = []
    for name, (lr, eps, decay) in multipliers_by_name(config).items():
        scale, own_decay = (0.5, 2) if ".3.ffn" in name else (3 if ".ffn." in name else 1, None)
        decay *= own_decay or 0.5 * (first[name].dim() == 2)
        own = {"factor": lr * scale, "eps": 1e-8 * eps, "weight_decay": decay}
        groups.append({"params": [reference.weights[name]], **own})
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98))
    for step, logged in enumerate(lines(tmp_path / "metrics.jsonl")):
        adam.zero_grad()
        loss = loss_of(reference, data.train.batch(range(12 * step, 12 * step + 12)))
        loss.backward()
        for name, weight in reference.weights.items():
            if is_frozen(name, [PATTERNS, *later][step // 2]):
                weight.grad = None
                adam.state.pop(weight, None)
        norm = torch.nn.utils.clip_grad_norm_(reference.weights.values(), 0.25)
        assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        for group in adam.param_groups:
            group["lr"] = logged["lr"] * group["factor"]
        adam.step()
    for name, weight in reference.weights.items():
        if not name.endswith("k.bias"):  # Its gradient is rounding alone, which Adam scales up.
            assert (last[name] - weight).norm() <= 1e-2 * (weight - first[name]).norm(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        layout(tensor=2) | {"parallel.sequence": True, "parallel.recompute": "full", "run.kernels": "torch"},
        ZERO_BUBBLE | GPU,
        {"train.compile": True},
    ],
    ids=["sequence", "zero-bubble", "compiled"],
)
def test_every_backend_and_layout_matches_one_process(tmp_path, single, split):
    run = train(tmp_path, FROZEN, {"optimizer.groups": GROUPS}, split)
    assert_same_run(run, single)
    assert_frozen(run)


@pytest.mark.slow
def test_in_bf16_under_muon_graphs_match_the_eager_run_and_a_resume_keeps_the_fp32_bits(tmp_path):
    settings = FROZEN | ZERO_BUBBLE | GPU | BF16 | {"optimizer.name": "muon", "train.deterministic": True}
    settings |= {"train.stop_after": 3}
    graphs = train(tmp_path / "graphs", settings, GRAPHS)
    assert [used for used, _ in verdicts(graphs)] == [True]
    assert_same_results(graphs, train(tmp_path / "eager", settings))
    resumed = train(tmp_path / "graphs", FROZEN, BF16, {"optimizer.name": "muon"}, layout(tensor=2))
    assert_same_bits(resumed.first, graphs.last)
    assert_frozen(graphs, resumed.last)
    name = "decoder.layers.2.attn.k.weight"
    assert torch.equal(resumed.parameters[name], graphs.first[name].bfloat16().float())


@pytest.mark.slow
def test_a_frozen_encoder_and_half_of_a_cross_attention(tmp_path):
    patterns = ["embed.*", "encoder.*", "*.cross.v.*"]
    settings = CASES["pairs skip"] | {"train.freeze": patterns, "train.steps": 2, "train.micro_batch": 6}
    split = train(tmp_path / "split", settings, layout(2, 2))
    assert_same_run(split, train(tmp_path / "one", settings))
    assert not [name for name in split.gradients if is_frozen(name, patterns)]


@pytest.mark.slow
def test_a_grown_model_keeps_what_is_frozen_and_what_a_thawed_tensor_has_missed(tmp_path):
    phases = [{"after_step": 2, "set": {"train.freeze": ["embed.*"]}}]
    begun = train(
        tmp_path / "run",
        SHAPE,
        {"train.freeze": ["embed.*", "*.1.*"], "phases": phases},
        {"train.stop_after": 3},
    )
    grown = grow(
        Checkpoint(tmp_path / "run/checkpoints/step-00000003"), tmp_path / "grown", Growth(8, method="stack")
    )
    missed = grown.manifest.missed_updates
    assert missed == {each.name: 2 for each in grown.manifest.spec.tensors() if each.layer in (1, 5)}
    ended = train(tmp_path / "grown", SHAPE, {"train.freeze": ["embed.*"], "model.layers": 8})
    assert torch.equal(ended.last["embed.tokens.weight"], begun.last["embed.tokens.weight"])
    assert Checkpoint(tmp_path / "grown/checkpoints/step-00000004").manifest.missed_updates == missed


def _costs(world, configs):
    found = []
    for config in configs:
        phase = build_phase(world, config)
        with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _added_product}) as flops:
            phase.engine.step(phase.batches.for_step(1, 0), 1e-3)
        memory = phase.engine.optimizer.memory
        slots = [slot for held in memory for slot, _ in held.buffer.slots]
        found.append((flops.get_total_flops(), sum(slot.numel for slot in slots)))
    return found


def _added_product(total, left, right, **_):
    return 2 * left[0] * left[1] * right[1]


def test_a_frozen_matrix_costs_no_gemm_and_lies_in_no_buffer_that_is_reduced(tmp_path):
    patterns = ["*.0.attn.q.weight", "*.0.ffn.down.weight", "*.1.attn.?.weight"]
    settings = SHAPE | {"run.kernels": "torch", "model.ffn_hidden": 48, "model.layers": 2}
    configs = [small_config(tmp_path, settings, {"train.freeze": each}) for each in ([], patterns)]
    (((flops, elements), (fewer_flops, fewer_elements)),) = on_ranks(1, _costs, configs)
    frozen = 4 * 32 * 32 + 32 * 48
    assert (flops - fewer_flops, elements - fewer_elements) == (2 * 12 * 16 * frozen, frozen)


def test_the_log_and_inspect_give_the_rates(single, capsys):
    rates = json.loads(call(capsys, "inspect", single.folder, "--rates", "--json")[1])["tensors"]
    assert {rate["name"]: rate["frozen"] for rate in rates} == {n: is_frozen(n) for n in single.parameters}
    name = "decoder.layers.3.ffn.up.weight"
    lr, eps, decay = multipliers_by_name(small_config(single.folder, SHAPE))[name]
    want = {"optimizer": "adamw", "lr": 3e-3 * 0.5 * lr, "eps": 1e-8 * eps, "weight_decay": 2 * decay}
    found = next(rate for rate in rates if rate["name"] == name)
    assert {key: found[key] for key in want} == pytest.approx(want)
    table = call(capsys, "inspect", single.folder, "--rates")[1]
    assert re.search(rf"{name} +adamw +{want['lr']:.3g} ", table)
    assert re.search(r"embed\.tokens\.weight +frozen", table)
    assert re.search(rf"ffn\.up matrices in layer 3 +{want['lr']:.2e} +adamw", single.output)
    assert re.search(r"tokens +frozen", single.output)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.freeze": ["layers.0.*"]}, r"'layers.0.\*' matches no tensor.* such as decoder.layers.0."),
        ({"train.freeze": ["decoder.*", "[eh]*"]}, "nothing to train"),
        ({"optimizer.groups": [{"match": "*.q"}]}, r"optimizer.groups.0: '\*.q' matches no tensor"),
        ({"optimizer.groups": [{"match": "*.q.*"}, {"match": "*"}]}, "groups.0 would have no effect"),
        ({"optimizer.groups": [{"match": "*", "lr_scal": 2}]}, "did you mean lr_scale"),
    ],
)
def test_idle_patterns_are_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        config = small_config(tmp_path, settings)
        check_patterns(spec_of(config, VocabularySpec(259)), config.optimizer)


def test_an_unquoted_pattern_gets_advice():
    with pytest.raises(UserError, match="put each pattern in quotes"):
        megadeep.load_config("tiny", ["train.freeze=[*.attn.*]"])


def test_a_later_phases_pattern_is_refused_before_the_first_step(tmp_path):
    phases = [{"after_step": 2, "set": {"train.freeze": ["*.layers.9.*"]}}]
    with pytest.raises(UserError, match=r"phases\.0: train\.freeze: .* matches no tensor"):
        train(tmp_path / "run", SHAPE, {"phases": phases})
    assert not (tmp_path / "run").exists()


class FreezesOnOneRank(megadeep.Callback):
    def before_step(self, trainer):
        if (trainer.rank, trainer.step) == (1, 1):
            trainer.model.requires_grad_(False)


@pytest.mark.slow
def test_a_callback_that_changes_requires_grad_ends_the_run_before_the_next_step(tmp_path):
    with pytest.raises(UserError, match=r"FreezesOnOneRank\.before_step has set requires_grad=False on"):
        train(tmp_path, SHAPE, layout(pipeline=2), callbacks=[FreezesOnOneRank()])
    assert len(lines(tmp_path / "metrics.jsonl")) == 1
