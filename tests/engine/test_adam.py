import pytest
import torch

from megadeep.optim import adam
from megadeep.optim.adam import adam_moments, build_adam, set_adam_step
from tests.ops.apex_stand_in import NVIDIA_APEX, FusedAdam, installed

SETTINGS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}
DEVICES = {"pytorch": "cpu", "apex": "cuda"}  # the stand-in computes on the CPU whatever it is told


@pytest.fixture(autouse=True)
def nvidia_apex(tmp_path, monkeypatch):
    with installed(NVIDIA_APEX, tmp_path, monkeypatch):
        yield


def groups():
    decayed, slow = (torch.linspace(-1, 1, 6).requires_grad_() for _ in range(2))
    return [{"params": [decayed], "weight_decay": 0.5}, {"params": [slow], "lr": 0.01}]


def params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps):
    for step in steps:
        for param in params(optimizer):
            param.grad = torch.sin(param.detach() * 5 + step)
        optimizer.step()
    return params(optimizer)


def reference(steps):
    return train(torch.optim.AdamW(groups(), weight_decay=0.0, foreach=False, **SETTINGS), range(steps))


def test_apex_is_chosen_on_a_gpu():
    optimizer, description = build_adam(groups(), "cuda", **SETTINGS)
    assert isinstance(optimizer, FusedAdam)
    assert description.startswith("Apex FusedAdam")


def test_pytorch_is_chosen_on_a_cpu():
    optimizer, description = build_adam(groups(), "cpu", **SETTINGS)
    assert isinstance(optimizer, adam.FusedAdamW)
    assert description == "PyTorch fused AdamW (NVIDIA Apex does not run on cpu)"


def test_a_tensor_too_long_for_the_kernel_is_updated_in_pieces(monkeypatch):
    monkeypatch.setattr(adam, "_ELEMENTS_PER_PIECE", 4)
    torch.testing.assert_close(train(build_adam(groups(), "cpu", **SETTINGS)[0], range(4)), reference(4))


def test_the_description_says_why_apex_is_not_used(monkeypatch):
    monkeypatch.setattr(adam, "apex_status", lambda: (False, "a reason"))
    assert build_adam(groups(), "cpu", **SETTINGS)[1] == "PyTorch fused AdamW (a reason)"


@pytest.mark.parametrize("kind", DEVICES)
def test_moments_made_early_are_zero_and_leave_training_unchanged(kind):
    optimizer, _ = build_adam(groups(), DEVICES[kind], **SETTINGS)
    moments = [moment for param in params(optimizer) for moment in adam_moments(optimizer, param)]
    assert not any(moment.any() for moment in moments)
    torch.testing.assert_close(train(optimizer, range(4)), reference(4))
    assert all(moment.all() for moment in moments)


@pytest.mark.parametrize("saver", DEVICES)
@pytest.mark.parametrize("loader", DEVICES)
@pytest.mark.parametrize("step_first", [False, True])
def test_state_moves_between_the_two_onto_replaced_parameters(saver, loader, step_first):
    old, _ = build_adam(groups(), DEVICES[saver], **SETTINGS)
    new, _ = build_adam(groups(), DEVICES[loader], **SETTINGS)
    for group, trained in zip(new.param_groups, train(old, range(3)), strict=True):
        group["params"] = [trained.detach().clone().requires_grad_()]  # as DeepSpeed puts in its partitions
    if step_first:
        set_adam_step(new, 3)
    for source, target in zip(params(old), params(new), strict=True):
        for saved, live in zip(adam_moments(old, source), adam_moments(new, target), strict=True):
            live.copy_(saved)
    if not step_first:
        set_adam_step(new, 3)
    torch.testing.assert_close(train(new, range(3, 6)), reference(6))
