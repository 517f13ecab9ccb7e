"""`--gpu`: a GPU's name, or the file of rates that launch/gpu-check.sh measured."""

import json
import os
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from megadeep.errors import UserError
from megadeep.plan.gpus import GPUS, H100, Gpu, gpu_of_device
from megadeep.plan.hardware import Hardware

FILE_NAME = "gpu.json"
_MOST_BYTES = 1 << 16
# Of a rate that was measured alone, on a cool GPU and a large tensor: what a long run may keep.
_SUSTAINED = 0.85
_UNITS = {"_tflops": 1e12, "_gb_per_second": 1e9}

# The upper bound is far above any GPU's figures in these units, and below the same in FLOP/s or bytes.
Rate = Annotated[float, Field(ge=1e-9, le=1e5)]


class GpuFile(BaseModel):
    """Each rate has the name of its field in `Hardware`, and then its unit."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    name: str = Field(min_length=1, max_length=100)
    memory_gb: Rate
    gpus_per_node: int | None = Field(None, ge=1, le=1024)
    peak_tflops: Rate | None = None
    gemm_tflops: Rate
    narrow_gemm_tflops: Rate
    fp8_gemm_tflops: Rate | None = None  # None: the GPU has no FP8
    attention_tflops: Rate
    narrow_attention_tflops: Rate
    flash_attention_tflops: Rate
    fp32_tflops: Rate
    vectorised_gb_per_second: Rate
    strided_gb_per_second: Rate
    to_gpu_gb_per_second: Rate
    to_host_gb_per_second: Rate
    node_link_gb_per_second: Rate | None = None
    network_gb_per_second: Rate | None = None


def find_gpu(given: str) -> Gpu:
    """A name comes before a file. The check's folder stands for the file in it."""
    spelling = "".join(filter(str.isalnum, given)).upper()
    for gpu in GPUS if os.sep not in given else ():
        if spelling in (gpu.name.replace(" ", ""), gpu.name.split()[-1]):
            return gpu
    path = os.path.expanduser(given)
    if not os.path.exists(path):
        raise UserError(
            f"--gpu {given!r} is neither a file nor one of {', '.join(gpu.name for gpu in GPUS)}; "
            f"for one of those with other memory, add --device-memory; for another GPU, "
            f"launch/gpu-check.sh measures a {FILE_NAME}"
        )
    return _gpu_of(_read(os.path.join(path, FILE_NAME) if os.path.isdir(path) else path))


def _read(path: str) -> GpuFile:
    wanted = f"--gpu takes the {FILE_NAME} that launch/gpu-check.sh writes"
    try:
        with open(path, "rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise ValueError("it is too large")
        values = json.loads(raw, object_pairs_hook=_each_key_once)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; {wanted}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path} as JSON: {error}; {wanted}") from None
    if not isinstance(values, dict) or not values.keys() & GpuFile.model_fields.keys() - {"name"}:
        raise UserError(f"{path} holds no GPU's rates; {wanted}")
    try:
        return GpuFile.model_validate(values)
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] == "missing")  # A misspelt key says more.
        key = first["loc"][0]
        problems = {"missing": f"{key} is missing", "extra_forbidden": f"unknown key {key}"}
        problem = problems.get(first["type"]) or f"{key}={json.dumps(first['input'])[:40]}: {first['msg']}"
        raise UserError(f"{path}: {problem}") from None


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key} is given twice")
        values[key] = value
    return values


def _gpu_of(file: GpuFile) -> Gpu:
    """What the file lacks is as for the known GPU of that name, or else the H100. `basis` says so."""
    rates = {
        key.removesuffix(suffix): value * unit
        for key, value in file.model_dump(exclude_none=True).items()
        for suffix, unit in _UNITS.items()
        if key.endswith(suffix)
    }
    peak, like = rates.pop("peak", rates["gemm"]), gpu_of_device(file.name) or H100
    if "network" in rates:
        rates["network_ring"] = rates["network"]

    def end(assumed: Hardware, share: float) -> Hardware:
        scaled: dict[str, Any] = {"fp8_gemm": None} | {key: share * rate for key, rate in rates.items()}
        return assumed._replace(peak=peak, per_node=file.gpus_per_node or assumed.per_node, **scaled)

    links = {"node_link": "links within a node", "network": "network"}
    *others, last = [words for key, words in links.items() if key not in rates] + ["time to launch a kernel"]
    assumed = f"{', '.join(others)} and {last}" if others else last
    basis = f"measured rates, with the {like.name}'s assumed {assumed}"
    if file.peak_tflops is None:
        basis += "; the peak is unknown, so MFU is of the measured GEMM rate"
    memory = round(file.memory_gb * 1e9)
    return Gpu(file.name, memory, end(like.realistic, _SUSTAINED), end(like.best, 1), basis)
