import pytest

from megadeep.errors import UserError
from megadeep.runtime.launch import Launch, first_host, launch_from

TORCH = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
SLURM = {"SLURM_JOB_ID": "120345", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
STEP = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "gpu[07-08]"}


@pytest.mark.parametrize(
    ("environ", "launch"),
    [
        ({}, None),
        (SLURM | {"SLURM_NTASKS": "8"}, None),  # a batch script
        (TORCH | {"LOCAL_SIZE": "4"}, Launch(5, 8, 1, 4, "a", 29500)),
        (TORCH | {"LOCAL_WORLD_SIZE": "4"} | SLURM | STEP, Launch(5, 8, 1, 4, "a", 29500)),
        (SLURM | STEP, Launch(5, 8, 1, 4, "gpu07", 20345)),
    ],
)
def test_launchers_are_recognised(environ, launch):
    assert launch_from(environ) == launch


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("n[3,5-7],m1", "n3"), ("r[1-2]n[01-04]", "r1n01")]
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first


def test_half_a_launcher_is_named():
    with pytest.raises(UserError, match="MASTER_ADDR"):
        launch_from({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"})
