"""Says at start-up when another layout would save a run on GPUs much of its time."""

import shlex

import psutil
import torch

from megadeep.config.whole import Config
from megadeep.model.spec import ModelSpec
from megadeep.plan.documents import typical_length
from megadeep.plan.gpus import H100, Gpu, gpu_of_device
from megadeep.plan.search import Cluster, Search
from megadeep.plan.summary import setting_of
from megadeep.runtime.session import Session
from megadeep.train.phase import Phase

_MUCH_FASTER = 1.25  # beyond what the estimate is likely to get wrong
_WORTH_A_RESTART = 3600  # seconds saved


def give_advice(phase: Phase, session: Session) -> None:
    if session.world.leads and session.device.type == "cuda":
        device, per_node = torch.cuda.get_device_properties(session.device), session.launch.local_size
        cluster = Cluster(
            session.world.size, device.total_memory, per_node, psutil.virtual_memory().total // per_node
        )
        spec = phase.engine.spec
        length = None if spec.config.attend_across_documents else typical_length(phase.data, phase.config)
        gpu = gpu_of_device(device.name) or H100
        if advice := advise(phase.config, spec, cluster, phase.steps.steps, length, gpu):
            session.console.warn(advice)


def advise(
    config: Config,
    spec: ModelSpec,
    cluster: Cluster,
    steps: int,
    document_length: int | None = None,
    gpu: Gpu = H100,
) -> str | None:
    own = setting_of(config, spec, config.layout(cluster.devices), True, document_length, gpu)
    search = Search(own, cluster)
    seconds = search.judge(search.base).speed.seconds
    within = min(seconds / _MUCH_FASTER, seconds - _WORTH_A_RESTART / max(steps, 1))
    if within <= 0 or not (found := search.fastest(1, within)):
        return None
    return (
        f"another layout is estimated to be {seconds / found[0].speed.seconds:.1f} times as fast on "
        f"{gpu.name}s: {' '.join(found[0].overrides)}. The run can be resumed on it; "
        f"`megadeep plan --devices {cluster.devices} --gpu {shlex.quote(gpu.name)}` lists more"
    )
