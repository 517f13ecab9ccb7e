"""Switches `train.cuda_graphs` on, and says what came of it."""

from megadeep.runtime.session import Session
from megadeep.train.phase import Phase
from megadeep.train.run_folder import RunFolder


def use_cuda_graphs(phase: Phase, folder: RunFolder, session: Session) -> None:
    start = phase.steps.start

    def report(used: bool, reason: str) -> None:
        if used:
            session.console.say(f"CUDA graphs: {reason}")
        else:
            session.console.warn(f"train.cuda_graphs does nothing, and all ranks run eagerly: {reason}")
        if session.world.leads:
            folder.event("cuda_graphs", start, used=used, reason=reason)

    if session.device.type != "cuda":
        report(False, "this run is on a CPU")
    elif phase.layout.expert > 1:
        report(False, "under parallel.expert, the sizes of the all-to-alls change with every micro-batch")
    elif phase.layout.context > 1:
        report(False, "under parallel.context, the kernels are long enough to hide their launches")
    elif reason := phase.engine.compute.why_experts_loop(phase.config):
        report(False, f"the host must read each expert's number of rows, because {reason}")
    elif phase.config.monitor.layers_every == 1:
        report(False, "monitored steps are eager, and monitor.layers_every=1 monitors all")
    else:
        phase.resources.callback(phase.engine.use_graphs(session.world, report).abandon)
