"""csrc/cuda, launch code included, on the CPU under the address and undefined-behaviour sanitizers."""

import shutil
import subprocess
from contextlib import closing

import pytest
import torch

from megadeep import ops
from megadeep.ops.backends import native_backend
from megadeep.ops.self_check import kernels as self_check
from tests.fp8 import cases as fp8_cases
from tests.ops.cases import CASES, Case, check_case
from tests.ops.elementwise_cases import CHECKS, check_seeds
from tests.ops.emulator.client import CSRC, EmulatedKernels, EmulatorStopped, build_server
from tests.ops.expert_cases import KERNEL_CHECKS, check_all_seeds, check_moves, check_route

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


def without_barrier(file, comment):
    barrier = f"__syncthreads();  // {comment}"
    return file, barrier, f"if (!PLANTED) {barrier}"


# Each is (file, text, replacement); PLANTED is true only in the run that asks for that bug.
BUGS = {
    "row-sum-read-early": without_barrier("reduce.cuh", "every warp's sums are written"),
    "row-sum-overwritten": without_barrier("reduce.cuh", "the previous call's sums have been read"),
    "merge-read-early": without_barrier("column_sums.cuh", "every warp's row is written"),
    "merge-overwritten": without_barrier("column_sums.cuh", "the rows may be overwritten"),
    "total-read-early": without_barrier("totals.cuh", "every warp's share is written"),
    "column-overrun": ("packs.cuh", "column < int(width)", "column < int(width) + PLANTED"),
    "small-workspace": ("kernels.cu", "return blocks *", "return (blocks - PLANTED) *"),
    "alignment-ignored": ("launch.cuh", "!= 0) return false;", "!= 0) return PLANTED;"),
    "block-barrier-per-warp": ("reduce.cuh", "(blockDim.x == kWarp)", "(blockDim.x == kWarp && !PLANTED)"),
    "empty-grid": ("kernels.cu", "if (blocks > 0)", "if (blocks > 0 || PLANTED)"),
}
ELEMENTWISE_BUGS = {
    "tile-sums-read-early": without_barrier("tiles.cuh", "every warp's sums are written"),
    "tile-sums-overwritten": without_barrier("tiles.cuh", "the previous columns' sums have been read"),
    "tile-overrun": ("activation.cuh", "column < call.width;", "column < call.width + PLANTED;"),
    "odd-head-overrun": (
        "rotary.cuh",
        "half + channel < call.width",
        "half + channel < call.width + PLANTED",
    ),
    "padding-summed": (
        "cross_entropy.cuh",
        "column + kLanes <= call.ids",
        "column + kLanes <= call.ids || PLANTED",
    ),
    "one-tally": ("streams.cu", "floats[threadIdx.x] = sum", "floats[PLANTED ? 0 : threadIdx.x] = sum"),
    "small-streams-workspace": (
        "streams.cu",
        "multiprocessors_) * each",
        "multiprocessors_) * each / (1 + PLANTED)",
    ),
    "streams-alignment-ignored": ("streams.cu", "if (!aligned ||", "if ((!aligned && !PLANTED) ||"),
}
EXPERT_BUGS = {
    "choosers-not-cleared": without_barrier("routing.cuh", "the bits are cleared"),
    "choosers-read-early": without_barrier("routing.cuh", "every token's bits are set"),
    "starts-read-early": without_barrier("routing.cuh", "the experts' starts are written"),
    "gradient-overwritten": ("routing.cuh", "{ __syncwarp(); }", "{ if (!PLANTED) __syncwarp(); }"),
    "last-chunk-overrun": (
        "routing.cuh",
        "first + bit < call.gating.tokens",
        "first + bit < call.gating.tokens + PLANTED",
    ),
    "too-few-slots": ("experts.cu", "count <= 2 * kWarp ", "count <= 2 * kWarp + PLANTED "),
    "no-tokens-no-ends": ("experts.cu", "call.gating.active, 1)", "call.gating.active, !PLANTED)"),
    "moves-alignment-ignored": ("experts.cu", "wide = aligned &&", "wide = (aligned || PLANTED) &&"),
    "idle-terms-added": (
        "experts.cu",
        "experts::has_rows(call, blockIdx.y)",
        "(PLANTED || experts::has_rows(call, blockIdx.y))",
    ),
}
NARROW, WIDE = Case(), Case(rows=(131,), width=1000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return build_server(CSRC, tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="module")
def server_with_bugs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    csrc = shutil.copytree(CSRC, folder / "csrc")
    for name, (file, text, replacement) in (BUGS | ELEMENTWISE_BUGS | EXPERT_BUGS).items():
        planted = f'(__builtin_strcmp(getenv("BUG"), "{name}") == 0)'
        edit(csrc / "cuda" / file, text, replacement.replace("PLANTED", planted))
    # fp32 alone compiles in a fifth of the time.
    edit(
        csrc / "problem.h",
        "switch (dtypes) {",
        "visit(float{}, float{});\nif constexpr (false) switch (dtypes) {",
    )
    edit(csrc / "elementwise.h", "bfloat16 ? visit(BFloat16{}) : visit(float{})", "visit(float{})")
    return build_server(csrc, folder)


def edit(path, text, replacement):
    source = path.read_text()
    assert source.count(text) == 1, f"{path.name} must hold {text!r} once"
    path.write_text(source.replace(text, replacement))


@pytest.fixture
def emulate(use_kernels):
    def start(server, **environment):
        kernels = EmulatedKernels([server], **environment)
        use_kernels(kernels)
        return closing(kernels)

    return start


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_float64(case, server, emulate):
    with emulate(server):
        check_case(case, "native")


@pytest.mark.parametrize("kernel", CHECKS)
def test_an_elementwise_kernel_matches_float64(kernel, server, emulate):
    with emulate(server):
        check_seeds(kernel, native_backend(CPU))


@pytest.mark.parametrize("name", KERNEL_CHECKS)
def test_a_mixtures_kernels_match_float64(name, server, emulate):
    with emulate(server):
        check_all_seeds(name, native_backend(CPU))


@pytest.mark.parametrize("kernel", fp8_cases.CHECKS)
def test_a_kernel_casts_to_fp8_as_the_format_says(kernel, server, emulate):
    with emulate(server):
        for width in fp8_cases.WIDTHS:
            fp8_cases.CHECKS[kernel](native_backend(CPU), width)


def test_the_backward_grid_leaves_multiprocessors_to_nccl(tmp_path):
    """A block for rows of 8,192 fills one, and four for rows of 2,048 do."""
    (tmp_path / "grid.cpp").write_text(
        '#include <cstdio>\n#include "cuda/shape.h"\nusing namespace megadeep::cuda;\n'
        "int main() { for (int width : {8192, 2048}) for (int count : {132, 108, 20, 1})"
        ' printf("%d ", int(backward_blocks(choose_shape(width, true), 1 << 16, count))); }'
    )
    subprocess.run(["c++", "-std=c++17", f"-I{CSRC}", "grid.cpp", "-o", "grid"], cwd=tmp_path, check=True)
    blocks = list(map(int, subprocess.check_output([tmp_path / "grid"]).split()))
    assert blocks == [116, 92, 15, 1, 464, 368, 60, 4]


def test_passes_the_self_check(server, emulate):
    with emulate(server):
        assert self_check.first_norm_mismatch(CPU, 64, torch.bfloat16, "layernorm") == ""
        assert self_check.first_elementwise_mismatch(CPU, torch.bfloat16) == ""
        assert self_check.first_streams_mismatch(CPU, (67, 2, 64), torch.bfloat16, False) == ""
        assert self_check.first_routing_mismatch(CPU, 8, 64, torch.bfloat16) == ""


def test_forward_without_saving(server, emulate):
    x, branch, weight = torch.randn(5, 64), torch.randn(5, 64), torch.randn(64)
    with emulate(server), torch.no_grad():
        found = ops.residual_norm(x, branch, weight, None, 2.0, kernels="native")
    torch.testing.assert_close(found, ops.residual_norm(x, branch, weight, None, 2.0, kernels="torch"))


@pytest.mark.parametrize(
    ("bug", "case", "failure", "message"),
    [
        ("row-sum-read-early", WIDE, AssertionError, "out is off"),
        ("row-sum-overwritten", WIDE, AssertionError, "x is off"),
        ("merge-read-early", NARROW, AssertionError, "weight is off"),
        ("merge-overwritten", NARROW, AssertionError, "weight is off"),
        ("total-read-early", NARROW, AssertionError, "(weight|bias) is off"),
        ("column-overrun", NARROW, EmulatorStopped, "heap-buffer-overflow"),
        ("small-workspace", NARROW, EmulatorStopped, "heap-buffer-overflow"),
        ("alignment-ignored", Case(layout="unaligned"), EmulatorStopped, "misaligned address"),
        ("block-barrier-per-warp", NARROW, EmulatorStopped, "threads diverged"),
        ("empty-grid", Case(rows=(0,)), EmulatorStopped, "launching the fused op's backward failed"),
    ],
    ids=list(BUGS),
)
def test_catches_a_planted_bug(bug, case, failure, message, server_with_bugs, emulate):
    with emulate(server_with_bugs, BUG="none"):
        check_case(case, "native")
    with emulate(server_with_bugs, BUG=bug), pytest.raises(failure, match=message):
        check_case(case, "native")


@pytest.mark.parametrize(
    ("bug", "kernel", "failure", "message"),
    [
        ("tile-sums-read-early", "activation", AssertionError, "bias's gradient is off"),
        ("tile-sums-overwritten", "rotary", AssertionError, "bias's gradient is off"),
        ("tile-overrun", "activation", EmulatorStopped, "heap-buffer-overflow"),
        ("odd-head-overrun", "rotary", EmulatorStopped, "heap-buffer-overflow"),
        ("padding-summed", "cross_entropy", AssertionError, "the loss is off"),
        ("one-tally", "streams", AssertionError, "the gradient of read is off"),
        ("small-streams-workspace", "streams", EmulatorStopped, "heap-buffer-overflow"),
        ("streams-alignment-ignored", "streams", EmulatorStopped, "misaligned address"),
    ],
    ids=list(ELEMENTWISE_BUGS),
)
def test_catches_a_bug_planted_in_an_elementwise_kernel(
    bug, kernel, failure, message, server_with_bugs, emulate
):
    def check_in_fp32():
        for seed in range(0, 16, 2):
            CHECKS[kernel](native_backend(CPU), seed)

    with emulate(server_with_bugs, BUG="none"):
        check_in_fp32()
    with emulate(server_with_bugs, BUG=bug), pytest.raises(failure, match=message):
        check_in_fp32()


@pytest.mark.parametrize(
    ("bug", "check", "seed", "failure", "message"),
    [
        ("choosers-not-cleared", check_route, 0, AssertionError, "the places are off"),
        ("choosers-read-early", check_route, 0, AssertionError, "the places are off"),
        ("starts-read-early", check_route, 8, AssertionError, "the places are off"),
        ("gradient-overwritten", check_route, 0, AssertionError, "the logits' gradient is off"),
        ("last-chunk-overrun", check_route, 0, EmulatorStopped, "heap-buffer-overflow"),
        ("too-few-slots", check_route, 36, AssertionError, "the choices are off"),
        ("no-tokens-no-ends", check_route, 3, EmulatorStopped, "placing of the experts' rows failed"),
        ("moves-alignment-ignored", check_moves, 20, EmulatorStopped, "misaligned address"),
        ("idle-terms-added", check_moves, 0, AssertionError, "the weights' gradients is off"),
    ],
    ids=list(EXPERT_BUGS),
)
def test_catches_a_bug_planted_in_a_mixtures_kernel(
    bug, check, seed, failure, message, server_with_bugs, emulate
):
    with emulate(server_with_bugs, BUG="none"):
        check(native_backend(CPU), seed)
    with emulate(server_with_bugs, BUG=bug), pytest.raises(failure, match=message):
        check(native_backend(CPU), seed)
