"""Both AdamWs against PyTorch's plain one, on a buffer whose tensors train differently."""

import pytest
import torch

from megadeep.description.tensors import TensorSpec
from megadeep.optim import adam, runs
from megadeep.optim.adam import ApexAdamW, PyTorchAdamW, build_adam, describe_adam
from megadeep.optim.buffers import plan_buffers
from megadeep.optim.memory import FlatMemory
from megadeep.optim.runs import runs_alike
from megadeep.optim.scaling import Hyperparameters
from megadeep.parallel.shard import Shard, Slot
from tests.ops.apex_stand_in import NVIDIA_APEX, installed

CPU, CUDA = torch.device("cpu"), torch.device("cuda")  # The stand-in computes on the CPU whatever it is told.
BETAS, LR = (0.8, 0.9), 0.1
SLOW, DECAYED = Hyperparameters(0.1, 1e-3, 0.0), Hyperparameters(1.0, 0.3, 0.5)
OF_NAME = {"q": SLOW, "k": SLOW, "v": DECAYED, "out": DECAYED}


@pytest.fixture(autouse=True)
def nvidia_apex(tmp_path, monkeypatch):
    with installed(NVIDIA_APEX, tmp_path, monkeypatch):
        yield


def allocated():
    slots = [
        Slot(
            torch.nn.Module(),
            "weight",
            (6 * len(names),),
            tuple(Shard.of(TensorSpec(n, (6,))) for n in names),
        )
        for names in (["q", "k", "v"], ["out"])
    ]
    held = FlatMemory.allocate(
        *plan_buffers(slots, lambda _: 1), adam.AdamW.state, 0, True, torch.float32, CPU
    )
    for _, weight in held.owned.views("weight"):
        weight.copy_(torch.linspace(-1, 1, 6))
    return held


def groups_of(held):
    return runs_alike([held], lambda tensor: OF_NAME[tensor.name])


def train(held, device, numbers):
    optimizer = build_adam(groups_of(held), BETAS, device)
    assert isinstance(optimizer, ApexAdamW if device == CUDA else PyTorchAdamW)
    for number in numbers:
        for (_, weight), (_, gradient) in zip(
            held.owned.views("weight"), held.owned.views_of(held.gradients), strict=True
        ):
            gradient.copy_(torch.sin(weight * 5 + number))
        optimizer.update(LR, number)
    return [weight for _, weight in held.owned.views("weight")]


def reference(numbers):
    weights = [torch.linspace(-1, 1, 6) for _ in OF_NAME]
    groups = [
        {"params": [weight], "lr": LR * multiplier, "eps": eps, "weight_decay": decay}
        for weight, (multiplier, eps, decay, _) in zip(weights, OF_NAME.values(), strict=True)
    ]
    optimizer = torch.optim.AdamW(groups, betas=BETAS, foreach=False)
    for number in numbers:
        for weight in weights:
            weight.grad = torch.sin(weight * 5 + number)
        optimizer.step()
    return weights


@pytest.mark.parametrize("first", [CPU, CUDA], ids=["pytorch", "apex"])
@pytest.mark.parametrize("then", [CPU, CUDA], ids=["pytorch", "apex"])
def test_each_tensor_gets_its_own_hyperparameters_and_the_state_moves_between_the_two(first, then):
    train(held := allocated(), first, range(1, 4))
    torch.testing.assert_close(train(held, then, range(4, 7)), reference(range(1, 7)))
    assert not held.weights[18:64].any()


@pytest.mark.parametrize("device", [CPU, CUDA], ids=["pytorch", "apex"])
def test_the_bias_correction_of_a_thawed_tensor_counts_its_own_updates(device):
    held = allocated()
    groups = runs_alike([held], lambda tensor: SLOW._replace(missed_updates=999 * (tensor.name == "v")))
    held.gradients.fill_(1)
    build_adam(groups, BETAS, device).update(LR, 1000)
    moved = {shard.name: torch.linspace(-1, 1, 6) - weight for shard, weight in held.owned.views("weight")}
    torch.testing.assert_close(moved["v"], torch.full((6,), 0.01 / 1.001))
    torch.testing.assert_close(moved["q"], torch.full((6,), 0.01 * 0.2 / (0.1**0.5 + 1e-3)))


def test_neighbours_that_train_alike_are_one_run_across_the_padding():
    lengths = {key: list(map(len, each["weight"])) for key, each in groups_of(allocated()).items()}
    assert lengths == {SLOW: [12], DECAYED: [64 + 6 - 12]}


def test_a_run_too_long_for_the_kernel_is_updated_in_pieces(monkeypatch):
    monkeypatch.setattr(runs, "LONGEST_PIECE", 4)
    assert len(groups_of(allocated())[SLOW]["weight"]) == 3
    torch.testing.assert_close(train(allocated(), CPU, range(1, 5)), reference(range(1, 5)))


def test_the_description_says_which_runs_and_why(monkeypatch):
    assert describe_adam(CUDA).startswith("Apex FusedAdam")
    assert describe_adam(CPU) == "PyTorch fused AdamW (NVIDIA Apex does not run on cpu)"
    monkeypatch.setattr(adam, "apex_status", lambda: (False, "a reason"))
    assert describe_adam(CPU) == "PyTorch fused AdamW (a reason)"
