"""What a mixture asks of a GPU: its launches, its host waits, its all-to-alls and its CUDA graphs."""

import os
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megadeep.model.experts.mixture import Mixture
from megadeep.ops import compat
from megadeep.ops.backends import backend_for
from megadeep.ops.experts.routing import Routing
from megadeep.runtime.compute import Compute
from tests import standin
from tests.engine.comparison import assert_same_run
from tests.experts.support import MODERN, SHORT, biases, experts, loads, split
from tests.gpu.support import BF16, GPU, Counted, standin_only
from tests.gpu.test_cuda_graphs import EXACT, GRAPHS, assert_same_results, verdicts
from tests.ops.expert_cases import check_all_seeds
from tests.ranks import on_ranks
from tests.runs import assert_same_bits, build_phase, small_config, train

pytestmark = standin_only
SHARED = experts(shared=1, ffn_hidden=16)
TUNED = SHORT | GPU | BF16 | SHARED | {"model.layers": 2, "train.steps": 3}
PLAIN, FP32 = {"run.kernels": "torch"}, {"train.precision": "fp32"}
ONE_KERNEL = "experts: one grouped GEMM for all of a rank's experts; self-check passed"


def _passes(world, config):
    """The counts of a mixture's forward and backward pass, and what each all-to-all of rows overlaps."""
    stage, hidden_behind = build_phase(world, config).engine.stage, []
    mixture = next(module for module in stage.modules() if isinstance(module, Mixture))
    x = torch.randn(32, 32).to("cuda", stage.runtime.dtype).requires_grad_()
    context = SimpleNamespace(unpadded=x[None, :, 0] > -1, added_losses=None, is_repeated=False)
    mixture(x, context)[0].backward(x.detach())  # The first GEMMs try what the device can do.

    def exchange(*arguments, start=dist.all_to_all_single, **options):
        if (work := start(*arguments, **options)) is None:
            return None
        in_flight = ExitStack()
        hidden_behind.append(in_flight.enter_context(standin.counted()))
        return SimpleNamespace(wait=lambda: (in_flight.close(), work.wait()))

    with mock.patch.object(dist, "all_to_all_single", exchange):
        with standin.counted() as forward:
            mixed = mixture(x, context)[0]
        with standin.counted() as backward:
            mixed.backward(x.detach())
    return forward, backward, [counts["launch"] for counts in hidden_behind]


def passes(folder, *settings):
    config = small_config(folder, TUNED, *settings)
    return on_ranks(config.layout().ranks, _passes, config, device="cuda")[0]


def ours(counts):
    return {name.split("::")[1]: n for name, n in counts["launch"].items() if name.startswith("megadeep")}


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_layer_is_one_grouped_gemm_for_each_product_and_never_waits(tmp_path, kernels):
    forward, backward, _ = passes(tmp_path, {"run.kernels": kernels})
    assert not forward["sync"] and not backward["sync"]
    assert [each["launch"]["aten::_grouped_mm"] for each in (forward, backward)] == [2, 4]


def test_the_kernels_leave_pytorch_only_the_gemms_and_the_routers_casts(tmp_path):
    forward, backward, _ = passes(tmp_path, MODERN, experts(ffn_hidden=16))
    assert ours(forward) == dict.fromkeys(
        ("route", "count_rows", "place_rows", "scatter", "activation", "gather"), 1
    )
    once = dict.fromkeys(("gather_gradients", "logits_gradient", "activation", "scatter", "gather"), 1)
    assert ours(backward) == once | {"add_used": 2}
    assert [each["launch"].total() for each in (forward, backward)] == [10, 16]


def test_the_loop_over_experts_waits_once(tmp_path):
    forward, backward, _ = passes(tmp_path, FP32)
    assert (forward["sync"].total(), backward["sync"].total()) == (1, 0)
    assert not forward["launch"]["aten::_grouped_mm"]


@pytest.mark.parametrize(
    "precision", [BF16, pytest.param(FP32, marks=pytest.mark.slow)], ids=["bf16", "fp32"]
)
def test_an_expert_axis_waits_once_and_hides_its_all_to_alls(tmp_path, precision):
    forward, backward, (to_experts, to_tokens, gradients_out, gradients_back) = passes(
        tmp_path, split(2), precision
    )
    assert (forward["sync"].total(), backward["sync"].total()) == (1, 0)
    assert (forward["nccl"], backward["nccl"]) == ({"alltoall_base": 3}, {"alltoall_base": 2})

    def gemms(launches):
        return sum(n for name, n in launches.items() if "mm" in name)

    # The shared expert's two GEMMs, and then its four with the router's two.
    assert [gemms(each) for each in (to_experts, to_tokens, gradients_out)] == [1, 1, 6]
    if precision is BF16:
        assert gradients_back["aten::_grouped_mm"] == gradients_back["megadeep::add_used"] == 2


def _grouped_gemms(world):
    device = torch.device("cuda", 0)
    for kernels in ("native", "torch"):
        with standin.counted() as counts:
            check_all_seeds("grouped GEMMs", backend_for(device, kernels))
        assert counts["launch"]["aten::_grouped_mm"]


def test_the_grouped_gemms_match_float64_with_empty_groups_and_without_rows():
    on_ranks(1, _grouped_gemms, device="cuda")


def _misuse_the_grouped_gemm(world):
    def ones(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype, device="cuda")

    x, ends = ones(16, 8), torch.tensor([3, 3, 12], dtype=torch.int32, device="cuda")
    mistakes = [
        (lambda: torch._grouped_mm(x, ones(3, 8, 8), ends, out_dtype=torch.float32), "dtype must match"),
        (lambda: torch._grouped_mm(x, ones(3, 8, 8), ends.long()), "int32"),
        (lambda: torch._grouped_mm(x, ones(3, 8, 8), ends.cpu()), "same device"),
        (lambda: torch._grouped_mm(x, ones(3, 8, 12), ends), "multiple of 16 bytes"),
        (lambda: torch._grouped_mm(ones(129)[1:].view(16, 8), ones(3, 8, 8), ends), "aligned"),
        (lambda: torch._grouped_mm(ones(8, 16), x, ends), "device-side assert"),
        (lambda: torch._grouped_mm(x.t(), x, ends.new_zeros(1024)), "1024 groups"),
    ]
    for mistake, message in mistakes:
        with pytest.raises(RuntimeError, match=message):
            mistake()
    assert torch._grouped_mm(x.t(), x, ends).isnan().all(dim=(1, 2)).tolist() == [False, True, False]
    assert torch._grouped_mm(x, ones(3, 8, 8), ends).isnan().any(dim=1).sum() == 4
    with standin.counted() as counts:
        torch._grouped_mm(x.float(), ones(3, 8, 8, dtype=torch.float32), ends)
    assert counts["sync"].total() == 1


def test_the_stand_in_has_the_grouped_gemms_rules():
    on_ranks(1, _misuse_the_grouped_gemm, device="cuda")


def _reasons(world, cases):
    found = []
    for gpu, version, config in cases:
        os.environ["STANDIN_GPU"] = gpu
        dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
        with mock.patch.object(torch, "__version__", type(torch.__version__)(version)):
            found.append(Compute(torch.device("cuda", 0), dtype, None).why_experts_loop(config))
    return found


def test_each_obstacle_to_the_grouped_gemm_is_named(tmp_path):
    cases = [
        ("H100", "2.8.0+cu128", {}, ""),
        ("B200", "2.10.0", experts(count=1024, ffn_hidden=16) | split(2, tensor=2), ""),
        ("H100", "2.9.0", FP32, "needs bf16"),
        ("A100", "2.9.0", {}, "this GPU is sm_80"),
        ("B200", "2.8.0", {}, "needs PyTorch 2.9.0 or newer on sm_100"),
        ("H100", "2.8.0a0+5228986", {}, "needs PyTorch 2.8.0 or newer on sm_90"),
        ("H100", "2.9.0", experts(ffn_hidden=17) | split(1, tensor=2), "multiples of 8, and a rank's is 9"),
        ("H100", "2.9.0", {"model.hidden": 36, "model.heads": 2}, "a rank's is 36"),
        ("H100", "2.9.0", experts(count=1024, ffn_hidden=8), "at most 1,023 experts on a rank"),
    ]
    given = [(gpu, version, small_config(tmp_path, TUNED, settings)) for gpu, version, settings, _ in cases]
    for found, (*_, want) in zip(on_ranks(1, _reasons, given, device="cuda")[0], cases, strict=True):
        assert found.endswith(want) and bool(found) == bool(want)


def _step_with_a_fault(world, config, fault):
    if world.rank and fault == "an idle expert's gradient is read":
        Routing.add_used = lambda routing, totals, terms, ends: totals.add_(terms)
    elif world.rank:
        compat.grouped_mm = mock.Mock(side_effect=RuntimeError(fault))
    phase = build_phase(world, config)
    result = phase.engine.step(phase.batches.for_step(1, 0), lr=0.0)
    return phase.engine.compute.why_experts_loop(config), result.fault


@pytest.mark.parametrize(
    ("fault", "message"),
    [("an idle expert's gradient is read", "the gradient of expert 1 is off by nan"), ("no kernel",) * 2],
)
def test_all_ranks_loop_over_the_experts_if_the_grouped_gemm_fails_on_one(tmp_path, fault, message):
    config = small_config(tmp_path, TUNED, PLAIN, split(2))
    for reason, not_finite in on_ranks(2, _step_with_a_fault, config, fault, device="cuda"):
        assert "grouped GEMM failed its self-check on rank 1" in reason and message in reason
        assert not_finite is None


@pytest.mark.slow
def test_the_kernels_train_as_plain_pytorch_does(tmp_path):
    native, plain = train(tmp_path / "native", TUNED), train(tmp_path / "plain", TUNED, PLAIN)
    assert "kernels: native" in native.output and ONE_KERNEL in native.output and ONE_KERNEL in plain.output
    assert_same_run(native, plain, "bf16")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"parallel.recompute": "full"}, PLAIN, experts(ffn_hidden=16, balance="sequence", z_loss=0.01)],
    ids=["bias", "plain PyTorch", "losses"],
)
def test_cuda_graphs_give_the_bits_of_a_deterministic_eager_run(tmp_path, settings):
    settings = EXACT | TUNED | settings
    replayed, eager = train(tmp_path / "graphs", settings, GRAPHS), train(tmp_path / "eager", settings)
    assert [used for used, _ in verdicts(replayed)] == [True], verdicts(replayed)
    assert_same_results(replayed, eager)
    assert loads(replayed) == loads(eager) != {}
    assert all(
        each.any() == ("balance" not in settings["model.experts"]) for each in biases(replayed.last).values()
    )


@pytest.mark.slow
def test_the_loop_says_why_it_runs_and_is_not_captured(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_GPU", "A100")
    run, reason = train(tmp_path, TUNED, GRAPHS), "needs sm_90 or sm_100, and this GPU is sm_80"
    (line,) = (line for line in run.output.splitlines() if line.startswith("experts: "))
    assert "the host waits for the GPU in each layer" in line and line.endswith(reason)
    ((used, why),) = verdicts(run)
    assert not used and why.endswith(reason)


@pytest.mark.slow
def test_an_expert_axis_connects_first_repeats_its_bits_and_is_not_captured(tmp_path):
    settings = EXACT | TUNED | split(2, data=4) | {"train.steps": 2}
    run = train(tmp_path / "graphs", settings, GRAPHS, callbacks=[Counted("nccl", "connect")])
    assert all("alltoall_base" in each for each in run.column("nccl")) and run.column("connect") == [[], []]
    ((used, why),) = verdicts(run)
    assert not used and "parallel.expert" in why
    assert_same_bits(run.last, train(tmp_path / "eager", settings).last)
