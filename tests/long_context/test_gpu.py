"""Windows and context ranks on stand-in GPUs: the check at the start, the log, graphs and the compiler."""

from functools import partial

import pytest
import torch

from benchmarks.gpu_check import long_attention
from megadeep.errors import RunError, UserError
from megadeep.ops import compat
from megadeep.ops.attention import Heads, Pattern, additive, attention
from megadeep.ops.backends import backend_for
from megadeep.ops.compat import Offsets
from megadeep.parallel.context.keys import AllKeys
from megadeep.runtime.compute import choose_compute
from megadeep.runtime.launch import Launch
from megadeep.world import World
from tests.commands import logged_steps
from tests.engine.comparison import assert_same_run
from tests.gpu.support import BF16, BRIEF, GPU, Counted, standin_only
from tests.gpu.test_cuda_graphs import EXACT, GRAPHS, assert_same_results, verdicts
from tests.ranks import on_ranks
from tests.runs import small_config, train

pytestmark = standin_only

WINDOW, MIXED = {"model.window": 2}, {"model.window": 2, "model.full_attention_every": 2}
LONG, FP32 = {"data.seq_len": 272}, {"train.precision": "fp32"}
DOCUMENTS, ENCODER = {"model.attend_across_documents": False}, {"model.arch": "encoder"}
PAIRS = {"model.arch": "encoder-decoder", "model.encoder_layers": 2}
HEADS, KEYS = {"parallel.context": 2}, {"parallel.context": 3}  # of four heads
PASSED = "; self-check passed"


def _outcome(folder, *settings):
    """The log's line on attention or else the error, and the warnings. One rank plays any layout."""
    config, warnings = small_config(folder, GPU, BF16, *settings), []
    try:
        return choose_compute(config, Launch(), World(), warnings.append).attention, warnings
    except (RunError, UserError) as error:
        return error, warnings


def _outcomes(world, folder, cases):
    return [_outcome(folder, settings) for settings in cases]


# The settings, the log's line on an A100, and a part of the only warning.
FORMS = [
    (WINDOW, f"FlashAttention (variable-length, window 2){PASSED}", None),
    ({"model.window": 16}, f"FlashAttention (causal){PASSED}", None),
    (MIXED, f"FlashAttention (causal), FlashAttention (variable-length, window 2){PASSED}", None),
    (PAIRS | WINDOW, f"memory-efficient (masked), FlashAttention (variable-length, window 2){PASSED}", None),
    (WINDOW | FP32, f"memory-efficient (masked, window 2){PASSED}", "needs bf16"),
    (DOCUMENTS | FP32, f"memory-efficient (masked){PASSED}", "grows with data.seq_len squared"),
    (
        WINDOW | LONG | {"run.attention": "efficient"},
        f"memory-efficient (masked in tiles, window 2){PASSED}",
        "data.seq_len × model.window, because run.attention=efficient",
    ),
    (WINDOW | {"run.attention": "cudnn"}, f"cuDNN (masked, window 2){PASSED}", "run.attention=cudnn"),
    (HEADS | FP32, f"memory-efficient (causal){PASSED}; context transport: heads in full layers", None),
    (
        HEADS | MIXED,
        "FlashAttention (causal), FlashAttention (variable-length, partial queries, window 2)"
        f"{PASSED}; context transport: heads in full layers, window in windowed layers",
        None,
    ),
    (
        KEYS | ENCODER,
        "FlashAttention (variable-length, partial queries), memory-efficient (masked, partial queries)"
        f"{PASSED}; context transport: keys in full layers",
        None,
    ),
    (
        KEYS | {"model.head_dim": 12},
        f"memory-efficient (masked, partial queries){PASSED}; context transport: keys in full layers",
        "a context rank's tokens × data.seq_len, because variable-length FlashAttention is not available",
    ),
]


@pytest.mark.slow
def test_each_form_is_checked_and_named_and_masks_are_warned_of(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_GPU", "A100")
    (found,) = on_ranks(1, _outcomes, tmp_path, [case[0] for case in FORMS], device="cuda")
    assert [line for line, _ in found] == [line for _, line, _ in FORMS]
    for (_, warnings), (settings, _, warned) in zip(found, FORMS, strict=True):
        assert [warned in warning for warning in warnings] == [True] * bool(warned), settings


@pytest.mark.slow
def test_a_named_kernel_that_cannot_run_a_form_is_refused(tmp_path):
    flash, cudnn, odd = {"run.attention": "flash"}, {"run.attention": "cudnn"}, {"model.head_dim": 12}
    cases = [flash | odd | WINDOW, flash | odd | KEYS, cudnn | WINDOW | LONG, cudnn | KEYS]
    (found,) = on_ranks(1, _outcomes, tmp_path, cases, device="cuda")
    for (error, warnings), settings in zip(found, cases, strict=True):
        assert isinstance(error, UserError) and not warnings, settings
        assert f"run.attention={settings['run.attention']} cannot run this model's attention (masked" in str(
            error
        )


def test_a_cpu_names_its_transports_too(tmp_path):
    line, warnings = _outcome(tmp_path, KEYS, MIXED, FP32, {"run.device": "cpu"})
    assert line == "own kernel; context transport: keys in full layers, window in windowed layers"
    assert not warnings


def _with_offsets(change):
    """Plants a kernel that works with other offsets than it is given, in both passes."""
    forward, backward = compat.variable_length_attention, compat.variable_length_gradients
    compat.variable_length_attention = lambda *call: forward(*call[:3], change(call[3]), call[4])
    compat.variable_length_gradients = lambda *call: backward(*call[:3], change(call[3]), call[4])


def _aligned_top_left(offsets):
    """A sequence's queries see only as many of its keys as they are. The next sequence gets the others."""
    if offsets.queries is offsets.keys:
        return offsets
    keys = offsets.keys.clone()
    keys[2::2] = keys[1:-1:2] + offsets.queries.diff()[1::2]
    return offsets._replace(keys=keys, most_keys=int(keys[-1]))


def _leave_unseen_keys_unwritten():
    sound = compat.variable_length_gradients

    def faulty(grad, operands, results, offsets, causal):
        of_queries, *others = sound(grad, operands, results, offsets, causal)
        unseen = (offsets.queries.diff() == 0).repeat_interleave(offsets.keys.diff())[:, None, None]
        return of_queries, *(torch.empty_like(each).where(unseen, each) for each in others)

    compat.variable_length_gradients = faulty


def _ignore_the_window_going_backward():
    sound = compat.variable_length_gradients
    compat.variable_length_gradients = lambda *call: sound(*call[:3], call[3]._replace(window=None), call[4])


def _ignore_masks_that_are_not_square():
    sound = torch.nn.functional.scaled_dot_product_attention
    torch.nn.functional.scaled_dot_product_attention = lambda q, k, v, mask, **options: sound(
        q, k, v, None if q.is_cuda and q.shape[2] != k.shape[2] else mask, **options
    )


def _without_window(offsets):
    return offsets._replace(window=None)


def _one_key_more(offsets):
    return offsets._replace(window=offsets.window and offsets.window + 1)


WIDE = {"model.window": 4096, "data.seq_len": 32768}
# What plants it, the settings that it must stop, and the result that it spoils.
FAULTS = {
    "window ignored": (
        partial(_with_offsets, _without_window),
        [WINDOW, MIXED | DOCUMENTS, PAIRS | WINDOW, WIDE, KEYS | WINDOW, KEYS | {"model.window": 8}],
        "the output",
    ),
    "window too wide by one": (partial(_with_offsets, _one_key_more), [WIDE, KEYS | WIDE], "the output"),
    "top-left causal": (partial(_with_offsets, _aligned_top_left), [KEYS, HEADS | WINDOW], "the output"),
    "unseen keys unwritten": (
        _leave_unseen_keys_unwritten,
        [KEYS, KEYS | ENCODER, HEADS | WINDOW],
        "the gradient of the keys",
    ),
    "window ignored backward": (_ignore_the_window_going_backward, [KEYS | WINDOW], "the queries' gradient"),
    "masks ignored": (_ignore_masks_that_are_not_square, [WINDOW | LONG | FP32, KEYS | FP32], "the output"),
}


def _outcomes_with(world, folder, fault):
    plant, cases, _ = FAULTS[fault]
    plant()
    return _outcomes(world, folder, [HEADS | DOCUMENTS, *cases])


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_stops_the_jobs_that_would_use_it(tmp_path, fault):
    ((spared, _), *stopped) = on_ranks(1, _outcomes_with, tmp_path, fault, device="cuda")[0]
    assert PASSED in spared
    for error, _ in stopped:
        assert isinstance(error, RunError) and f"self-check on cuda:0: {FAULTS[fault][2]}" in str(error), (
            error
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "later"),
    [(LONG, WINDOW), ({"parallel.data": 3}, KEYS | {"parallel.data": 1})],
    ids=["window", "context"],
)
def test_a_later_phase_is_checked_before_the_first_step(tmp_path, first, later):
    settings = first | {"run.attention": "cudnn", "phases": [{"after_step": 1, "set": later}]}
    with pytest.raises(UserError, match=r"phases\.0.* run\.attention=cudnn cannot run"):
        train(tmp_path, BRIEF, GPU, BF16, {"train.micro_batch": 2}, settings)
    assert logged_steps(tmp_path) == 0


@pytest.mark.slow
def test_the_warning_about_masks_comes_once(tmp_path):
    phases = [{"after_step": 1, "set": WINDOW}, {"after_step": 2, "set": {"model.window": 3}}]
    output = train(tmp_path, BRIEF, GPU, {"train.micro_batch": 12, "phases": phases}).output
    assert output.count("WARNING: attention uses masks") == 1
    assert output.index("attention uses masks") < output.index("attention: ")


FEW = {"model.layers": 2, "train.global_batch": 4, "train.micro_batch": 2, "data.valid_samples": 2}
ROUTES = {
    "offsets": (
        MIXED | BF16 | {"model.kv_heads": 2, "model.positions": "rope"},
        "(variable-length, window 2)",
    ),
    "tiles": (
        MIXED | LONG | {"train.micro_batch": 1, "train.global_batch": 2},
        "(masked in tiles, window 2)",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_windows_in_cuda_graphs_give_the_eager_runs_bits(tmp_path, route):
    settings, logged = ROUTES[route]
    replayed = train(tmp_path / "graphs", EXACT, FEW, settings, GRAPHS)
    assert [used for used, _ in verdicts(replayed)] == [True] and logged in replayed.output
    assert_same_results(replayed, train(tmp_path / "eager", EXACT, FEW, settings))


@pytest.mark.slow
@pytest.mark.parametrize(("route", "kernel"), [("offsets", "varlen"), ("tiles", "efficient")])
def test_compiled_windows_match_a_cpu(tmp_path, route, kernel):
    settings = BRIEF | FEW | ROUTES[route][0]
    compiled = GPU | {"train.compile": True}
    run = train(tmp_path / "gpu", settings, compiled, callbacks=[Counted("attention")])
    assert kernel in run.column("attention")[-1]
    assert_same_run(run, train(tmp_path / "cpu", settings, FP32), settings.get("train.precision", "fp32"))


def _masks_that_layers_keep(world):
    mask, kept = additive(torch.ones(1, 1, 5, 13, dtype=torch.bool, device="cuda"), torch.float32), []
    q, kv = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((5, 8), (13, 16)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x), x)[1], lambda x: x):
        attention(q, kv, Heads(1, 1, 8), Pattern(1, mask, False))
    return [x.data_ptr() == mask.data_ptr() for x in kept if x.shape == mask.shape]


@pytest.mark.slow
def test_layers_share_a_mask_with_an_odd_number_of_keys():
    assert on_ranks(1, _masks_that_layers_keep, device="cuda") == [[True]]


def _break_the_kernels_rules(world):
    def attend(x, sequences=1):
        starts = torch.tensor([0, *[4] * sequences], dtype=torch.int32, device="cuda")
        return compat.variable_length_attention(
            x, x, x, offsets := Offsets(starts, starts, 4, 4), True
        ), offsets

    wide = torch.randn(4, 1, 24, dtype=torch.bfloat16, device="cuda")
    for x in (wide[..., 4:12], wide[..., :12].contiguous()[..., :8]):
        with pytest.raises(RuntimeError, match="16 bytes"):
            attend(x)
    with pytest.raises(RuntimeError, match="65,535 sequences"):
        attend(wide, 65536)
    (own, offsets), (other, _) = attend(wide), attend(2 * wide)
    gradients = partial(compat.variable_length_gradients, wide, [wide] * 3, offsets=offsets, causal=True)
    for mixed in ((other[0], *own[1:]), (own[0], *other[1:])):
        assert not torch.equal(gradients(own)[0], gradients(mixed)[0])


@pytest.mark.slow
def test_the_stand_in_holds_to_what_flash_attention_assumes():
    on_ranks(1, _break_the_kernels_rules, device="cuda")


def _try_transports_that_lose_gradients(world):
    sound = AllKeys.give_back
    AllKeys.give_back = lambda self, grad: sound(self, grad * (world.rank == 0))
    backend = backend_for(torch.device("cuda", world.rank), "native")
    long_attention.transports(long_attention.Setting(backend, Heads(4, 2, 8), 256, 4, 64, 1), world)


@pytest.mark.slow
def test_the_gpu_check_sees_a_wrong_transport():
    with pytest.raises(SystemExit, match="keys, 32 tokens on 2 GPUs: the output and the gradient are off"):
        on_ranks(2, _try_transports_that_lose_gradients, device="cuda")
