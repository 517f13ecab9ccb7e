"""The commands and launchers on GPUs."""

import json
import socket
from pathlib import Path

import pytest
import torch

from benchmarks.ports import free_port
from benchmarks.runs import PUBLISHED
from tests.commands import MEGADEEP, call, run
from tests.engine.test_families import PAIRS
from tests.gpu.support import BF16, BRIEF, GPU, command_on_gpus, standin_only
from tests.runs import column, events, layout, lines, overrides, train

pytestmark = pytest.mark.slow
STANDIN = Path(__file__).parents[1] / "standin/run.sh"
MODERN = {"model.positions": "rope", "model.kv_heads": 2, "model.activation": "swiglu"}


@pytest.fixture(scope="module", params=[MODERN, PAIRS], ids=["decoder", "pairs"])
def trained(request, tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained"), request.param, BRIEF, GPU, BF16).folder


def test_the_quickstarts_config_trains_as_it_does_on_cpus(tmp_path):
    words = "train", "tiny", "train.stop_after=3", "train.precision=fp32", "parallel.pipeline=2"
    statuses, _, err = command_on_gpus(tmp_path, 2, *words, "run.device=cuda", f"run.dir={tmp_path / 'gpus'}")
    assert statuses == [0, 0], err
    status, _, err = run(
        *MEGADEEP, *words, "run.device=cpu", "parallel.pipeline=1", f"run.dir={tmp_path / 'cpu'}"
    )
    assert status == 0, err
    (start,) = events(tmp_path / "gpus", "start")
    assert (start["device"], start["kernels"], start["layout"]["pipeline"]) == ("cuda", "native", 2)
    assert column(tmp_path / "gpus", "loss") == pytest.approx(column(tmp_path / "cpu", "loss"), rel=1e-4)


def test_eval_on_another_layout_repeats_the_validation_loss(tmp_path, trained):
    words = "eval", trained, "--json", "run.device=cuda", "parallel.pipeline=2"
    statuses, out, err = command_on_gpus(tmp_path, 2, *words)
    assert statuses == [0, 0], err
    result = json.loads(out)
    assert (result["device"], result["precision"]) == ("cuda", "bf16")
    assert result["loss"] == pytest.approx(lines(trained / "metrics.jsonl")[-1]["valid_loss"], rel=1e-4)


def test_eval_measures_each_layer_as_it_does_on_a_cpu(tmp_path, capsys, trained):
    words = "eval", trained, "--layers", "--json", "train.precision=fp32", "data.valid_samples=2"
    statuses, out, err = command_on_gpus(tmp_path, 2, *words, "run.device=cuda")
    assert statuses == [0, 0], err
    expected = json.loads(call(capsys, *words, "run.device=cpu")[1])["layers"]
    for found, want in zip(json.loads(out)["layers"], expected, strict=True):
        assert found.pop("stack") == want.pop("stack")
        assert found == pytest.approx(want, rel=1e-4)


def test_generate_draws_the_tokens_that_it_draws_on_a_cpu(tmp_path, capsys, trained):
    words = "generate", trained, "--prompt=A clss", "--json", "--temperature=1", "--max-new-tokens=20"
    statuses, out, err = command_on_gpus(tmp_path, 1, *words, "--device=cuda", "--precision=fp32")
    assert statuses == [0], err
    ids = json.loads(out)["ids"]
    assert len(set(ids)) > 5
    assert ids == json.loads(call(capsys, *words, "--device=cpu")[1])["ids"]


@standin_only
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_one_rank_without_cuda_ends_the_job_and_is_named(tmp_path, monkeypatch, device):
    """A hang would outlast the patience of `command_on_gpus`, and give the status of a killed rank."""
    monkeypatch.setenv("STANDIN_BROKEN_RANK", "1")
    settings = overrides(tmp_path / "run", BRIEF, layout(data=2), {"run.device": device})
    statuses, _, err = command_on_gpus(tmp_path, 2, "train", PUBLISHED, *settings)
    assert statuses == [1, 1], err
    assert f"rank 1 on {socket.gethostname()}" in err
    assert err.count("Error 802") == 1
    assert not (tmp_path / "run/metrics.jsonl").exists()


@standin_only
def test_a_driver_that_torch_cannot_use_does_not_lead_to_training_on_cpus(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_BROKEN_RANK", "all")
    settings = overrides(tmp_path / "run", BRIEF, {"run.device": "auto"})
    statuses, _, err = command_on_gpus(tmp_path, 1, "train", PUBLISHED, *settings)
    assert (statuses, "Error 802" in err, "run.device=cpu" in err) == ([1], True, True), err


@standin_only
def test_doctor_reports_gpus_that_do_not_start(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_BROKEN_RANK", "all")
    statuses, out, err = command_on_gpus(tmp_path, 1, "doctor", "--json")
    cpu, *gpus = json.loads(out)["devices"]
    assert (statuses, cpu["self_check"], len(gpus)) == ([1], "passed", 8), err
    assert all(gpu.keys() == cpu.keys() and "Error 802" in gpu["self_check"] for gpu in gpus)


@standin_only
@pytest.mark.parametrize("launcher", ["own", "deepspeed"])
def test_launched_ranks_find_their_gpus(tmp_path, launcher):
    deepspeed = ["deepspeed", "--num_gpus=2", f"--master_port={free_port()}", "--module", "megadeep"]
    settings = overrides(tmp_path / "gpu", BRIEF, layout(pipeline=2), {"run.device": "auto"})
    status, _, err = run(
        STANDIN, *(MEGADEEP if launcher == "own" else deepspeed), "train", PUBLISHED, *settings
    )
    assert status == 0, err
    assert events(tmp_path / "gpu", "start")[0]["device"] == "cuda"
    expected = train(tmp_path / "cpu", BRIEF).column("loss")
    torch.testing.assert_close(column(tmp_path / "gpu", "loss"), expected, rtol=1e-4, atol=0)
