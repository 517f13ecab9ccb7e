"""What a rank says of its device and its host."""

import fcntl
import os
import socket

import pytest
import torch
import torch.distributed as dist

from megadeep.checkpoint.identity import Identity
from megadeep.errors import RunError, UserError
from megadeep.runtime import device as devices
from megadeep.runtime.launch import Launch
from megadeep.train import run_folder
from tests.ranks import on_ranks
from tests.runs import joined, small_config

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
    ],
)
def test_the_peak_goes_by_whole_words_of_the_name(monkeypatch, name, teraflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert devices.peak_flops(GPU, torch.bfloat16) == (teraflops and teraflops * 1e12)


def _choice_and_warnings(world, variables, cores):
    os.environ |= variables
    devices.usable_cores, launch = lambda: cores, Launch(3, 8, 3, 8)
    chosen = devices.choose_device("auto", launch)
    return chosen.index, " ".join(devices.device_warnings("auto", chosen, launch))


@pytest.mark.slow
@pytest.mark.parametrize("binding", [{"SLURM_GPUS_PER_TASK": "1"}, {"SLURM_GPU_BIND": "single:1"}])
def test_slurms_binding_and_too_few_cores_are_named(binding):
    bound = binding | {"SLURM_JOB_ID": "1", "STANDIN_GPUS": "1"}
    ((index, warnings),) = on_ranks(1, _choice_and_warnings, bound, 1, device="cuda")
    assert (index, "--gpu-bind=none" in warnings, "--cpus-per-task" in warnings) == (0, True, True)
    assert on_ranks(1, _choice_and_warnings, bound | {"STANDIN_GPUS": "8"}, 8, device="cuda") == [(3, "")]


def test_cuda_starts_with_many_queues_unless_the_user_chose(monkeypatch):
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    monkeypatch.delenv(name, raising=False)
    with devices.many_gpu_queues():
        assert os.environ[name] == "32"
    assert name not in os.environ
    monkeypatch.setenv(name, "1")
    with devices.many_gpu_queues():
        assert f"{name}=1" in " ".join(devices.device_warnings("cuda", GPU, Launch(3, 8, 3, 8)))
    assert os.environ[name] == "1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"STANDIN_GPUS": "2"}, "runs 8 ranks but has 2"),
        ({"STANDIN_BROKEN_RANK": "all"}, "rank 3 on .*Error 802"),
    ],
)
def test_a_hosts_fault_may_be_retried_and_never_moves_the_run_to_cpus(variables, message):
    with pytest.raises(RunError, match=message):
        on_ranks(1, _choice_and_warnings, variables, 8, device="cuda")


def _longest_record_in_the_store(world):
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return max(len(store.get(key)) for key in store.list_keys())


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="this torch cannot list a store's keys")
def test_what_a_rank_publishes_for_gloo_does_not_grow_with_the_job():
    assert on_ranks(2, _longest_record_in_the_store)[0] == on_ranks(5, _longest_record_in_the_store)[0]


@pytest.mark.parametrize(("host", "failure"), [(socket.gethostname(), UserError), ("elsewhere", RunError)])
def test_a_lock_from_another_host_is_waited_for_and_may_be_retried(tmp_path, monkeypatch, host, failure):
    monkeypatch.setattr(run_folder, "_LOCK_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(run_folder, "_REMOTE_LOCK_PATIENCE_SECONDS", 0.3)
    said = []
    with open(tmp_path / ".lock", "w") as lock:
        print(f"process 1 on {host}", file=lock, flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(failure, match=f"another job .* on {host}"):
            run_folder.RunFolder(tmp_path)._take_lock(said.append)
    assert len(said) == (failure is RunError)


def _warnings_on_two_hosts(world, config, folder, locks_are_local):
    session, said = joined(world, config)._replace(hosts=["a", "b"]), []
    session.console.warn = said.append
    if locks_are_local and world.rank:
        fcntl.flock = lambda *arguments: None
    run_folder.RunFolder(folder).enter(session, Identity.new(folder))
    return said


@pytest.mark.parametrize("local", [False, True])
def test_a_mount_whose_locks_stay_on_one_host_is_named(tmp_path, local):
    said, _ = on_ranks(2, _warnings_on_two_hosts, small_config(tmp_path), tmp_path, local)
    assert ["within one host only" in warning for warning in said] == [True] * local
