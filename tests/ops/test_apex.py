import importlib.util
import sys

import pytest
import torch

from megadeep import ops
from megadeep.ops import norm as norm_module
from megadeep.ops.apex import apex_runs_on
from tests.ops.apex_stand_in import NVIDIA_APEX, PYPI_APEX, installed

each_norm = pytest.mark.parametrize(
    ("norm", "with_bias"), [("layernorm", True), ("layernorm", False), ("rmsnorm", False), ("rmsnorm", True)]
)


def check_plain_norm(norm, with_bias, device="cpu"):
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((3, 5, 16), 16, 16))
    with torch.autocast(x.device.type, torch.bfloat16):
        found = ops.plain_norm(x, weight, bias if with_bias else None, 0.01, norm)
    centred = x - x.mean(-1, keepdim=True) if norm == "layernorm" else x
    expected = centred / (centred.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight + bias * with_bias
    torch.testing.assert_close(found, expected)


def test_the_unrelated_package_is_neither_used_nor_imported(tmp_path, monkeypatch):
    if importlib.util.find_spec("amp_C"):
        pytest.skip("NVIDIA Apex's extensions are installed")
    with installed(PYPI_APEX, tmp_path, monkeypatch):
        usable, reason = ops.apex_status()
        assert not usable
        assert "unrelated" in reason
        assert "apex" not in sys.modules


def test_nvidia_apex_is_recognised_and_used_on_gpus_only(tmp_path, monkeypatch):
    with installed(NVIDIA_APEX, tmp_path, monkeypatch):
        assert ops.apex_status()[0]
        assert apex_runs_on(torch.device("cuda"))
        assert not apex_runs_on(torch.device("cpu"))


def test_nvidia_apex_needs_a_gpu(tmp_path, monkeypatch):
    with installed(NVIDIA_APEX, tmp_path, monkeypatch, with_gpu=False):
        assert ops.apex_status() == (False, "NVIDIA Apex is installed, but needs a CUDA device")


def test_a_build_for_another_pytorch_is_reported(tmp_path, monkeypatch):
    with installed(
        NVIDIA_APEX | {"amp_C.py": "raise ImportError('undefined symbol')"}, tmp_path, monkeypatch
    ):
        assert ops.apex_status() == (
            False,
            "NVIDIA Apex is installed, but cannot be imported: undefined symbol",
        )


@each_norm
def test_plain_norm_by_pytorch(norm, with_bias):
    check_plain_norm(norm, with_bias)


@each_norm
def test_plain_norm_by_the_stand_in(norm, with_bias, tmp_path, monkeypatch):
    monkeypatch.setattr(norm_module, "apex_runs_on", lambda device: True)
    monkeypatch.delattr(norm_module, "normalize")
    with installed(NVIDIA_APEX, tmp_path, monkeypatch):
        check_plain_norm(norm, with_bias)


@pytest.mark.gpu
@each_norm
def test_plain_norm_on_a_gpu(norm, with_bias, cuda):
    check_plain_norm(norm, with_bias, cuda)
