import pytest
import torch
from torch.utils.checkpoint import checkpoint

from megadeep import ops
from tests.ops.cases import BF16, OPS_WITH_COPY, Case, make_inputs, run_op

each_rule = pytest.mark.parametrize("rule", list(OPS_WITH_COPY))
each_backend = pytest.mark.parametrize("kernels", ["native", "torch"])


def leaves(case):
    return {name: tensor.requires_grad_() for name, tensor in make_inputs(case)[0].items()}


@each_rule
def test_one_stream_sized_tensor_is_kept_and_no_mask(rule):
    case = Case(rule, rows=(64,), width=256, branch=BF16)
    saved_bytes = []

    def record(tensor):
        saved_bytes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        run_op(case, *make_inputs(case), "native")
    assert sorted(saved_bytes) == [64 * 8, 64 * 8, 256 * 4, 64 * 256 * 4]  # keys, statistics, weight, stream


@each_rule
@each_backend
def test_autocast_changes_nothing(rule, kernels):
    case = Case(rule, branch=BF16)
    expected = run_op(case, *make_inputs(case), kernels)
    with torch.autocast("cpu", BF16):
        found = run_op(case, *make_inputs(case), kernels)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@each_rule
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_the_result_is_the_same(rule, mode):
    op, inputs = OPS_WITH_COPY[rule], leaves(Case(branch=BF16))
    with mode():
        found = op(**inputs, alpha=2.0, kernels="native")
    assert not any(output.requires_grad for output in found)
    torch.testing.assert_close(found, op(**inputs, alpha=2.0, kernels="native"), rtol=0, atol=0)


@each_rule
def test_recomputation_gives_the_same_gradients(rule):
    def recomputed(**arguments):
        return checkpoint(OPS_WITH_COPY[rule], use_reentrant=False, **arguments)

    case = Case(rule, branch=BF16)
    found = run_op(case, *make_inputs(case), "native", recomputed)
    torch.testing.assert_close(found, run_op(case, *make_inputs(case), "native"), rtol=0, atol=0)


@each_rule
@pytest.mark.parametrize("trained", ["x", "branch", "weight", "bias", "branch_bias"])
def test_any_one_input_may_be_the_only_one_trained(rule, trained):
    case = Case(rule, used_outputs=(0,))
    inputs, upstream, dropout = make_inputs(case)
    grads = []
    for kernels in ("native", "torch"):
        leaf = inputs[trained].clone().requires_grad_()
        out, _ = OPS_WITH_COPY[rule](**inputs | {trained: leaf}, alpha=2.0, dropout=dropout, kernels=kernels)
        grads.append(torch.autograd.grad(out, leaf, upstream[0]))
    torch.testing.assert_close(*grads)


@each_rule
def test_16_bit_parameters_get_16_bit_gradients(rule):
    case = Case(rule, stream=BF16, branch=BF16)
    inputs, upstream, dropout = make_inputs(case)
    rounded = {name: tensor.bfloat16() for name, tensor in inputs.items()}
    widened = inputs | {name: rounded[name].float() for name in ("weight", "bias", "branch_bias")}
    expected = {name: t.bfloat16() for name, t in run_op(case, widened, upstream, dropout, "native").items()}
    torch.testing.assert_close(run_op(case, rounded, upstream, dropout, "native"), expected, rtol=0, atol=0)


@each_backend
def test_the_short_forms_and_their_default_eps(kernels):
    x, branch, weight, bias = 1e-3 * torch.randn(3, 16), 1e-3 * torch.randn(3, 16), *torch.randn(2, 16)
    torch.testing.assert_close(
        ops.residual_norm(x, branch, weight, bias, 2, kernels=kernels),
        torch.layer_norm(2 * x + branch, [16], weight, bias, 1e-5),
    )
    torch.testing.assert_close(
        ops.skip_norm(x, branch, weight, bias, 2, kernels=kernels),
        2 * torch.layer_norm(x, [16], weight, bias, 1e-6) + branch,
    )


@each_rule
@each_backend
def test_no_copy_is_made_when_the_dtypes_are_equal(rule, kernels):
    out, copy = OPS_WITH_COPY[rule](**leaves(Case()), alpha=2.0, kernels=kernels)
    assert copy is out


def test_changing_a_saved_input_in_place_is_noticed():
    inputs = leaves(Case())
    x = inputs["x"] * 1
    out = ops.skip_norm(**inputs | {"x": x}, alpha=2.0, kernels="native")
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_second_derivative_is_refused():
    inputs = leaves(Case())
    out = ops.residual_norm(**inputs, alpha=2.0, kernels="native")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out.sum(), inputs["x"], create_graph=True)


def test_function_transforms_run_on_pytorch_unless_native_is_demanded():
    inputs = leaves(Case())

    def loss(x, kernels):
        return ops.residual_norm(**inputs | {"x": x}, alpha=2.0, kernels=kernels).sum()

    (expected,) = torch.autograd.grad(loss(inputs["x"], "native"), inputs["x"])
    torch.testing.assert_close(torch.func.grad(loss)(inputs["x"], "auto"), expected)
    with pytest.raises(RuntimeError, match=r"torch\.func transforms"):
        torch.func.grad(loss)(inputs["x"], "native")
