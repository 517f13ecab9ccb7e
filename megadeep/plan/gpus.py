"""The GPUs that `plan` knows. docs/planning.md states their rates.

The peaks and the memory are from NVIDIA's data sheets. Every other figure is an assumption: none has been
measured on a GPU.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from megadeep.errors import UserError
from megadeep.plan.hardware import Hardware

_TERA, _GIGA = 10**12, 10**9


class Gpu(NamedTuple):
    """A kind of GPU in its usual cluster. Its two sets of rates give the two ends of each estimate."""

    name: str
    memory: int
    realistic: Hardware
    best: Hardware
    basis: str = "constants that no GPU has measured"

    def check_precision(self, precision: str) -> None:
        if precision == "fp8" and self.best.fp8_gemm is None:
            raise UserError(f"train.precision=fp8, but the {self.name} has no FP8; set it to bf16")

    def in_nodes_of(self, count: int) -> "Gpu":
        realistic, best = (rates._replace(per_node=count) for rates in (self.realistic, self.best))
        return self._replace(realistic=realistic, best=best)

    def with_flash_attention(self) -> "Gpu":
        realistic, best = (
            rates._replace(
                attention=min(rates.attention, rates.flash_attention),
                narrow_attention=min(rates.narrow_attention, rates.flash_attention),
            )
            for rates in (self.realistic, self.best)
        )
        return self._replace(realistic=realistic, best=best)


def _gpu(
    name: str,
    gigabytes: int,
    peak: float,
    teraflops: Mapping[str, tuple[float, float]],
    gigabytes_a_second: Mapping[str, tuple[float, float]],
) -> Gpu:
    """Each pair is the realistic rate and the best case."""

    def end(index: int, launch: float, ring_hop: float) -> Hardware:
        rates: dict = {"fp8_gemm": None} | {key: pair[index] * _TERA for key, pair in teraflops.items()}
        rates |= {key: pair[index] * _GIGA for key, pair in gigabytes_a_second.items()}
        host = rates.pop("host")
        return Hardware(peak * _TERA, to_gpu=host, to_host=host, launch=launch, ring_hop=ring_hop, **rates)

    return Gpu(name, gigabytes * _GIGA, end(0, 40e-6, 4.5e-6), end(1, 25e-6, 0.0))


# The realistic attention is FlashAttention-2's. The best case is cuDNN's, where PyTorch chooses that.
_HOPPER = {
    "gemm": (600, 650),
    "narrow_gemm": (500, 550),
    "fp8_gemm": (1050, 1200),
    "attention": (320, 480),
    "narrow_attention": (270, 300),
    "flash_attention": (320, 350),
    "fp32": (45, 50),
}
_PCIE_5_AND_400_GBIT: dict[str, tuple[float, float]] = {
    "network": (35, 35),
    "network_ring": (40, 43.75),
    "host": (35, 52),
}

A100 = _gpu(
    "A100",
    80,
    312,
    {
        "gemm": (205, 240),
        "narrow_gemm": (175, 205),
        "attention": (160, 190),
        "narrow_attention": (140, 165),
        "flash_attention": (160, 190),
        "fp32": (16, 18),
    },
    {
        "vectorised": (1400, 1700),
        "strided": (900, 1050),
        "node_link": (200, 230),
        "network": (18, 18),
        "network_ring": (20, 22),
        "host": (12, 25),  # Two GPUs usually share one PCIe 4 link to the host.
    },
)
H100 = _gpu(
    "H100",
    80,
    989,
    _HOPPER,
    {"vectorised": (2200, 2700), "strided": (1400, 1700), "node_link": (320, 350), **_PCIE_5_AND_400_GBIT},
)
H200 = _gpu(
    "H200",
    141,
    989,
    _HOPPER,
    {"vectorised": (3150, 3900), "strided": (1800, 2200), "node_link": (320, 350), **_PCIE_5_AND_400_GBIT},
)
B200 = _gpu(
    "B200",
    180,
    2250,
    {
        "gemm": (1250, 1450),
        "narrow_gemm": (900, 1100),
        "fp8_gemm": (2000, 2600),
        "attention": (350, 1000),
        "narrow_attention": (300, 600),
        "flash_attention": (350, 400),
        "fp32": (50, 60),
    },
    {"vectorised": (5000, 6300), "strided": (2400, 3200), "node_link": (580, 680), **_PCIE_5_AND_400_GBIT},
)
RTX_4090 = _gpu(
    "RTX 4090",
    24,
    165,  # with sums in fp32, as training needs
    {
        "gemm": (140, 158),
        "narrow_gemm": (120, 140),
        "fp8_gemm": (220, 300),
        "attention": (120, 145),
        "narrow_attention": (110, 135),
        "flash_attention": (120, 145),
        "fp32": (42, 52),
    },
    {
        "vectorised": (780, 900),
        "strided": (560, 680),
        "node_link": (6, 16),  # No NVLink and no peer-to-peer: NCCL goes through host memory.
        "network": (1.1, 2.8),  # 10 to 25 Gb/s for each GPU
        "network_ring": (1.1, 2.8),
        "host": (18, 25),
    },
)
GPUS = (A100, H100, H200, B200, RTX_4090)


def gpu_of_device(name: str) -> Gpu | None:
    """By the name that CUDA gives. Slices, PCIe cards and laptops' chips bear the same, and are slower."""
    if re.search(r"\b(MIG|PCIe|NVL|Laptop)\b", name, re.IGNORECASE):
        return None
    return next((gpu for gpu in GPUS if re.search(rf"\b{gpu.name}\b", name)), None)
