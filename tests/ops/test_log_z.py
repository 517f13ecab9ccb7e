"""The cross-entropy's backward pass, when the log-sum-exp has a gradient of its own."""

import pytest
import torch
import torch.nn.functional as F

from megadeep.ops.backends import native_backend
from megadeep.ops.cross_entropy import CrossEntropy, Objective

# Each sign, zero and cancellation. The last row has no label, and its NaN must reach nothing.
OF_LOSS = [1.0, 0.0, -2.0, 1.0, 0.5, 0.0, -1.0, torch.nan]
OF_LOG_Z = [0.5, 3.0, 0.5, -1.0, -4.0, 0.0, 0.0, torch.nan]


def check(steps, device):
    logits = 4 * torch.randn(8, 259, generator=torch.Generator().manual_seed(0))
    targets, upstream = torch.tensor([0, 258, 130, 5, 129, 7, 200, -100]), torch.tensor([OF_LOSS, OF_LOG_Z])
    leaf = logits.double().requires_grad_()
    outputs = F.cross_entropy(leaf, targets, reduction="none", label_smoothing=0.1), leaf.logsumexp(dim=1)
    (want,) = torch.autograd.grad(outputs, leaf, upstream.nan_to_num().double().unbind())

    targets, (of_loss, of_log_z) = targets.to(device), upstream.to(device)
    shares = [
        (logits[:, ids.start : ids.stop].contiguous().to(device), Objective(ids, 259, 0.1))
        for ids in (range(129), range(129, 259))
    ]
    summaries = torch.cat([steps.summarise(held, targets, objective) for held, objective in shares])
    log_z, _ = steps.combine(summaries, targets, shares[0][1])
    found = [steps.differentiate(held, targets, log_z, of_loss, each, of_log_z) for held, each in shares]
    torch.testing.assert_close(torch.cat(found, dim=1).double().cpu(), want, rtol=1e-5, atol=1e-6)


def test_the_formula_matches_float64():
    check(CrossEntropy(), "cpu")


def test_the_cpu_kernel_matches_float64(instruction_set):
    check(native_backend(torch.device("cpu")).cross_entropy, "cpu")


@pytest.mark.gpu
def test_the_cuda_kernel_matches_float64(cuda):
    check(native_backend(cuda).cross_entropy, cuda)
