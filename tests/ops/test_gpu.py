"""What only a GPU can show. The numerical cases are in test_against_float64.py."""

from functools import partial

import pytest
import torch

from megadeep import ops
from megadeep.ops.attention import Heads, takes_offsets
from megadeep.ops.backends import backend_for
from megadeep.ops.self_check.attention import check_attention, check_offset_attention, check_partial_attention
from tests.ops.cases import BF16, F32, Case, check_case, make_inputs, run_op

pytestmark = pytest.mark.gpu
CASE = Case(rows=(4096,), width=1024, branch=BF16)


def test_the_self_check_passes(cuda):
    status = ops.check_kernels(cuda, 1024, BF16, "native")
    assert status.self_check == "passed", status.reason


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_attention_stays_fused_and_passes_its_self_check(cuda, dtype, masked):
    if dtype == BF16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a GPU with bf16")
    for heads, length in ((Heads(2, 2, 64), 256), (Heads(4, 1, 128), 64), (Heads(4, 2, 20), 37)):
        kernel, mismatch = check_attention(cuda, dtype, heads, length, masked)
        assert kernel != "unfused" and not mismatch, (heads, length, kernel, mismatch)


@pytest.mark.parametrize("causal", [False, True])
def test_variable_length_attention_passes_its_self_check(cuda, causal):
    if not takes_offsets(cuda, BF16, 64):
        pytest.skip("needs a GPU with FlashAttention")
    for heads, length in ((Heads(2, 2, 64), 256), (Heads(4, 1, 128), 64), (Heads(4, 2, 24), 37)):
        assert check_offset_attention(cuda, BF16, heads, length, causal) == ("FlashAttention", "")


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 1), (True, 40)])
def test_partial_queries_pass_their_self_check(cuda, causal, window):
    if not takes_offsets(cuda, BF16, 64):
        pytest.skip("needs a GPU with FlashAttention")
    for heads in (Heads(2, 2, 64), Heads(4, 1, 128), Heads(4, 2, 24)):
        check = partial(check_partial_attention, backend_for(cuda, "torch"), BF16, heads, causal, window)
        assert check(masked=False) == ("FlashAttention", "") and not check(masked=True).mismatch


def test_a_cuda_graph_replays_it_bit_for_bit(cuda):
    """Capture fails if the op synchronises, allocates behind PyTorch's back or leaves the current stream."""
    inputs, upstream, dropout = make_inputs(CASE, cuda)
    run_op(CASE, inputs, upstream, dropout, "native")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run_op(CASE, inputs, upstream, dropout, "native")
    inputs["x"].normal_()
    dropout.row_keys.add_(1)
    graph.replay()
    torch.testing.assert_close(replayed, run_op(CASE, inputs, upstream, dropout, "native"), rtol=0, atol=0)


def test_it_follows_its_tensors_to_another_device(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    check_case(CASE, "native", torch.device("cuda", (cuda.index + 1) % torch.cuda.device_count()))
    assert torch.cuda.current_device() == cuda.index


def test_rows_past_element_two_to_the_31(cuda):
    if torch.cuda.mem_get_info(cuda)[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    x = torch.randn(2**19 + 1, 4096, dtype=BF16, device=cuda)
    weight = torch.randn(4096, device=cuda)

    def last_rows(rows):
        leaf = rows.detach().requires_grad_()
        out = ops.residual_norm(leaf, rows, weight, None, 2.0, kernels="native")
        return out[-2:].detach().clone(), torch.autograd.grad(out, leaf, rows)[0][-2:].clone()

    torch.testing.assert_close(last_rows(x), last_rows(x[-2:]), rtol=0, atol=0)
