"""`plan` for other GPUs than the H100: by name, from a measured file, as ranges, and for a budget."""

import json

import pytest

from megadeep.plan.gpu_file import find_gpu
from megadeep.plan.gpus import A100, B200, GPUS, H100, H200, RTX_4090, gpu_of_device
from megadeep.train.layout_advice import advise
from tests.commands import call
from tests.plan.test_plan import plan
from tests.plan.test_speed import inputs

SMALL = "deep-1b", "model.layers=16", "parallel.data=16"
TIMES = [f"estimated_{key}" for key in ("step_seconds", "tokens_per_second", "mfu", "days", "gpu_hours")]
# The H100's best case.
MEASURED = {
    "name": "NVIDIA H100 80GB HBM3",
    "memory_gb": 85.0,
    "gpus_per_node": 8,
    "peak_tflops": 989,
    "gemm_tflops": 650,
    "narrow_gemm_tflops": 550,
    "fp8_gemm_tflops": 1200,
    "attention_tflops": 480,
    "narrow_attention_tflops": 300,
    "flash_attention_tflops": 350,
    "fp32_tflops": 50,
    "vectorised_gb_per_second": 2700,
    "strided_gb_per_second": 1700,
    "to_gpu_gb_per_second": 52,
    "to_host_gb_per_second": 52,
    "node_link_gb_per_second": 350,
    "network_gb_per_second": None,
}


@pytest.fixture
def gpu_file(tmp_path):
    def write(content=MEASURED):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "gpu.json").write_text(text)
        return tmp_path / "gpu.json"

    return write


def test_each_gpu_has_its_own_memory_and_peak_and_a_newer_one_is_faster(capsys):
    plans = [plan(capsys, *SMALL, "--gpu", name) for name in ("rtx-4090", "A100", "h100", "H200", "B200")]
    assert [each["device_memory"] / 1e9 for each in plans] == [24, 80, 80, 141, 180]
    flops = 6 * 256 * 2048 * (16 * (12 * 768**2 + 2048 * 768) + 768 * 50_304)
    peaks = [flops / 16e12 / each["estimated_step_seconds"] / each["estimated_mfu"] for each in plans]
    assert peaks == pytest.approx([165, 312, 989, 989, 2250])
    for end in (0, 1):
        seconds = [each["estimated_step_seconds_range"][end] for each in plans]
        assert seconds == sorted(set(seconds), reverse=True)
    assert plan(capsys, *SMALL, "--gpu=A100", "--device-memory=40GB")["device_memory"] == 40e9


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_no_realistic_rate_beats_the_best_case_or_the_peak(gpu):
    for key, low, high in zip(gpu.best._fields, gpu.realistic, gpu.best, strict=True):
        assert low == high or (low > high if key in ("launch", "ring_hop") else low < high), key
    assert gpu.best.attention < gpu.best.gemm < gpu.best.peak
    assert gpu.best.fp8_gemm is None if gpu is A100 else gpu.best.gemm < gpu.best.fp8_gemm < 2 * gpu.best.peak


def test_every_time_is_a_range_that_ends_at_the_best_case(capsys):
    words = (
        *SMALL,
        "--devices=16",
        "phases=[{after_step: 9, set: {train.global_batch: 128}}]",
        "model.layers=2",
    )
    found = plan(capsys, *words)
    for figures in (found, found["own_layout"], *found["layouts"], *found["phases"]):
        for key in figures.keys() & TIMES:
            low, high = figures[f"{key}_range"]
            assert low < high and figures[key] == (high if key in TIMES[1:3] else low)
    low, high = found["estimated_mfu_range"]
    assert f"MFU {100 * low:.1f}–{100 * high:.1f}%" in call(capsys, "plan", *words)[1]


@pytest.mark.parametrize(
    ("name", "low", "high"), [("deep-1b", 29, 32), ("deep-7b", 40, 43), ("deepnet-200", 25, 38)]
)
def test_the_low_end_stays_under_the_45_percent_that_tuned_trainers_publish(capsys, name, low, high):
    found = plan(capsys, name, "--gpu=H100", f"parallel.data={16 if name == 'deep-7b' else 64}")
    assert low < 100 * found["estimated_mfu_range"][0] < high


def test_a_run_that_must_use_flash_attention_has_no_cudnn_in_its_best_case(capsys):
    words = "deep-7b", "model.layers=16", "parallel.data=16", "--gpu=H100"
    usual, *flash = (
        plan(capsys, *words, *more)["estimated_mfu_range"]
        for more in ([], ["train.deterministic=true"], ["run.attention=flash"])
    )
    assert flash[0] == flash[1] and flash[0][0] == usual[0] and flash[0][1] < 0.97 * usual[1]


@pytest.mark.parametrize(("name", "is_narrow"), [("deep-1b", True), ("deep-7b", False)])
def test_fp8_is_compared_with_bf16_and_a_narrow_model_is_told_so(capsys, name, is_narrow):
    words = name, "model.layers=32", "parallel.data=2", "--gpu=H100"
    bf16, fp8 = (plan(capsys, *words, f"train.precision={precision}") for precision in ("bf16", "fp8"))
    assert fp8["estimated_fp8_speedup"] == bf16["estimated_step_seconds"] / fp8["estimated_step_seconds"]
    assert ("too narrow to gain" in call(capsys, "plan", *words, "train.precision=fp8")[1]) == is_narrow


def test_on_a_cluster_fp8_is_also_compared_with_the_best_layout_for_bf16(capsys):
    bf16, fp8 = (
        plan(capsys, "deep-7b", "--devices=1", f"train.precision={each}") for each in ("bf16", "fp8")
    )
    over_best = fp8["estimated_fp8_speedup_over_best"]
    assert over_best == bf16["estimated_step_seconds"] / fp8["estimated_step_seconds"]
    assert over_best < fp8["estimated_fp8_speedup"]


def test_the_size_of_a_node_counts_without_a_search(capsys):
    eight, one = (plan(capsys, *SMALL, "--gpu=A100", f"--devices-per-node={count}") for count in (8, 1))
    assert one["estimated_step_seconds"] > 1.05 * eight["estimated_step_seconds"]


@pytest.mark.parametrize("more", [[], ["phases=[{after_step: 20000, set: {train.global_batch: 512}}]"]])
def test_a_budget_of_the_runs_own_hours_buys_its_tokens(capsys, more):
    whole = plan(capsys, *SMALL, *more, "--gpu=A100")
    phases = whole.get("phases", [whole])
    fast, slow = (sum(phase["estimated_gpu_hours_range"][end] for phase in phases) for end in (0, 1))
    tokens = 256 * 2048 * (60_000 if more else 40_000)
    words = *SMALL, *more, "--gpu=A100", f"--gpu-hours={slow}"
    assert plan(capsys, *words)["estimated_budget_tokens_range"] == pytest.approx(
        [tokens, tokens * slow / fast]
    )
    assert f"buy an estimated {tokens / 1e9:.2f}–" in call(capsys, "plan", *words)[1]


def test_what_does_not_fit_buys_no_tokens(capsys):
    status, out, _ = call(capsys, "plan", "deep-7b", "--gpu=4090", "--gpu-hours=10", "--json")
    assert (status, json.loads(out)["estimated_budget_tokens_range"]) == (1, None)


def test_a_measured_file_gives_the_best_case_and_says_what_it_lacks(capsys, gpu_file):
    assert find_gpu(str(gpu_file().parent)).best == H100.best
    found = plan(capsys, *SMALL, "--gpu", gpu_file())
    assert found["device_memory"] == 85e9
    assert found["estimated_step_seconds_range"][1] > found["estimated_step_seconds"] / 0.86
    said = "from measured rates, with the H100's assumed network and time to launch a kernel:"
    assert f"on the NVIDIA H100 80GB HBM3, {said}" in call(capsys, "plan", *SMALL, "--gpu", gpu_file())[1]
    slow = plan(capsys, *SMALL, "--gpu", gpu_file(MEASURED | {"network_gb_per_second": 1}))
    assert slow["estimated_step_seconds"] > 1.2 * found["estimated_step_seconds"]
    unknown = plan(capsys, *SMALL, "--gpu", gpu_file(MEASURED | {"name": "L40S", "peak_tflops": None}))
    assert unknown["estimated_mfu"] == pytest.approx(found["estimated_mfu"] * 989 / 650)
    assert "MFU is of the measured GEMM rate" in unknown["gpu"]["basis"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "as JSON: Expecting value: line 1"),
        ("[" * 50_000, "as JSON"),
        (" " * 70_000, "too large"),
        ('{"gemm_tflops": 1, "gemm_tflops": 2}', "gemm_tflops is given twice"),
        ([MEASURED], "holds no GPU's rates"),
        ({"setup": {}, "parts": {}}, "--gpu takes the gpu.json"),
        ({"name": "mine", "memory_gb": 80}, "gemm_tflops is missing"),
        ({key.replace("fp32", "f32"): value for key, value in MEASURED.items()}, "unknown key f32_tflops"),
        *(
            (MEASURED | {"gemm_tflops": bad}, "gemm_tflops=")
            for bad in (0, "650", True, 650e12, float("nan"))
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_one_clear_error(capsys, gpu_file, content, said):
    status, out, err = call(capsys, "plan", "deep-1b", "--gpu", path := gpu_file(content))
    assert (status, out, said in err, str(path) in err, err.count("\n")) == (2, "", True, True, 1), err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--gpu=A100-40GB"], "neither a file nor one of A100, H100, H200, B200, RTX 4090"),
        (["--gpu=A100", "train.precision=fp8"], "the A100 has no FP8"),
        (["--host-memory=1GB"], "limits the search of --devices"),
        (["--gpu="], "neither a file"),
        (["--gpu=A100", "run.device=cpu"], "--gpu is for GPUs, but run.device=cpu"),
        (["--gpu-hours=5", "run.device=cpu", "--devices=2"], "--gpu-hours is for GPUs"),
        (["--gpu-hours=0"], "not a number above 0"),
    ],
)
def test_bad_options_are_refused(capsys, words, said):
    status, out, err = call(capsys, "plan", "deep-1b", *words)
    assert (status, out, said in err) == (2, "", True), err


def test_a_device_is_known_only_by_whole_words_and_not_if_it_is_a_slower_namesake():
    known = (
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H200",
        "NVIDIA B200",
        "NVIDIA GeForce RTX 4090",
    )
    assert list(map(gpu_of_device, known)) == [A100, H100, H200, B200, RTX_4090]
    others = "NVIDIA RTX A1000", "NVIDIA GB200", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB MIG 1g.10gb"
    assert not any(map(gpu_of_device, others))


def test_advice_is_for_the_gpu_at_hand():
    """Tensor ranks cost little over NVLink, and much without it."""
    job = inputs(
        "deep-7b", 2, "model.layers=8", "parallel.pipeline=1", "parallel.tensor=2", "parallel.schedule=1f1b"
    )
    assert advise(*job, 10**6, gpu=A100) is None
    assert "--gpu 'RTX 4090'" in advise(*job, 10**6, gpu=RTX_4090)
