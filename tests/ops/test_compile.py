import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs, EagerAndRecordGraphs

from megadeep import ops
from megadeep.ops.fused_norm.operator import fused_norm, fused_norm_backward
from tests.ops.cases import BF16, OPS_WITH_COPY, Case, make_inputs, run_op

pytestmark = pytest.mark.slow

CASES = [
    Case("residual", branch=BF16),
    Case("skip", branch=BF16, layout="transposed"),
    Case("residual", norm="rmsnorm", bias=False, branch_bias=False, rate=0.0),
    Case("skip", stream=BF16, branch=BF16, rate=0.0),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def targets(graph):
    return {node.target for node in graph.graph.nodes}


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")  # about PyTorch's own recording backend
@pytest.mark.parametrize("case", CASES, ids=str)
def test_one_graph_calls_the_kernels_each_way(case):
    backend = AotEagerAndRecordGraphs()
    compiled = torch.compile(OPS_WITH_COPY[case.rule], fullgraph=True, backend=backend)
    found = run_op(case, *make_inputs(case), "auto", compiled)
    torch.testing.assert_close(found, run_op(case, *make_inputs(case), "native"), rtol=0, atol=0)
    (forward,), (backward,) = backend.fw_graphs, backend.bw_graphs
    assert torch.ops.megadeep.fused_norm.default in targets(forward)
    assert torch.ops.megadeep.fused_norm_backward.default in targets(backward)


def test_one_graph_serves_every_row_count_and_site():
    compiled = torch.compile(ops.residual_norm_with_copy, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((5, "default"), (9, "fail_on_recompile")):
        case = Case(rows=(rows,), branch=BF16)
        inputs, upstream, dropout = make_inputs(case)
        arguments = (case, inputs, upstream, dropout._replace(site=rows + 10), "native")
        with torch.compiler.set_stance(stance):
            found = run_op(*arguments, compiled)
        torch.testing.assert_close(found, run_op(*arguments), rtol=0, atol=0)


def test_the_compiler_never_sees_the_dropout_constants_that_overflow():
    backend = EagerAndRecordGraphs()
    dropout = ops.Dropout(0.5, torch.arange(6).view(3, 2).T, site=1)
    found = torch.compile(ops.apply_dropout, fullgraph=True, backend=backend)(torch.ones(2, 3, 43), dropout)
    assert torch.equal(found, ops.apply_dropout(torch.ones(2, 3, 43), dropout))
    assert torch.ops.megadeep.dropout_hash_inputs.default in targets(backend.graphs[0])
    assert torch.arange not in targets(backend.graphs[0])
    torch.library.opcheck(torch.ops.megadeep.dropout_hash_inputs, (dropout.row_keys, 1, 43))


def test_inductor_compiles_the_op_beside_the_plain_ones():
    def block(x, branch, weight, bias, branch_bias, alpha, eps, dropout, norm, kernels):
        x = ops.add_branch(ops.plain_norm(x, weight, bias, eps), branch, dropout=dropout._replace(site=1))
        return ops.residual_norm_with_copy(
            x, branch, weight, bias, alpha, branch_bias=branch_bias, dropout=dropout, kernels=kernels
        )

    case = Case(width=43)
    arguments = (case, *make_inputs(case), "native")
    found = run_op(*arguments, torch.compile(block, fullgraph=True))
    torch.testing.assert_close(found, run_op(*arguments, block), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_opcheck(case):
    inputs, (grad_out, grad_copy), dropout = make_inputs(case)
    names = ("x", "branch", "weight", "bias", "branch_bias")
    tensors = [inputs[name].detach().requires_grad_() if name in inputs else None for name in names]
    keys = dropout.row_keys if case.rate else None
    settings = (case.rule == "skip", case.norm == "rmsnorm", 2.0, 1e-5, case.rate, dropout.site)
    forward_arguments = (*tensors, keys, *settings, case.stream != case.branch)
    torch.library.opcheck(fused_norm, forward_arguments)

    _, _, normalized, stats = fused_norm(*forward_arguments)
    saved = inputs["x"] if case.rule == "skip" else normalized
    backward_tensors = (grad_out, grad_copy, saved, stats, inputs["weight"], keys)
    torch.library.opcheck(fused_norm_backward, (*backward_tensors, *settings, case.branch))


def test_fake_tensors_get_shapes_without_running_the_kernels(use_kernels):
    use_kernels(None)
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(3, 8)
        out, copy = ops.residual_norm_with_copy(x, x.bfloat16(), torch.empty(8), None, 2.0)
    assert (out.shape, out.dtype, copy.shape, copy.dtype) == (x.shape, x.dtype, x.shape, BF16)
