"""`train.profile`: a trace of chosen steps, and how their time divides."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import ProfilerActivity, profile, record_function

from megadeep.checkpoint.files import named_failure
from megadeep.monitor.time_shares import STEP, time_shares
from megadeep.train.view import State

_MOST_ROWS = 16


@contextmanager
def traced(state: State) -> Iterator[None]:
    """Wraps the next step, and traces it if `train.profile` lists it."""
    session, step = state.session, state.progress.step + 1
    if step not in state.phase.config.train.profile:
        yield
        return
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (session.device.type == "cuda")]
    with profile(activities=activities) as trace:
        session.world.barrier()  # Else one rank's slow start would show as the others' wait.
        with record_function(STEP):
            yield
    path = state.folder.path / "profile" / f"step-{step}-rank-{session.world.rank}.json"
    with named_failure("write", path):
        path.parent.mkdir(exist_ok=True)
        trace.export_chrome_trace(str(path))
        shares = time_shares(json.loads(path.read_bytes())["traceEvents"])
    if ranks := session.world.gather(shares):
        state.folder.event("profile", step, seconds=ranks)
        session.console.say(f"step {step} is traced in {path.parent}; tracing slows it\n{_table(ranks)}")


def _table(ranks: list[dict[str, float]]) -> str:
    lines = ["rank  seconds  " + "  ".join(ranks[0])]
    for rank, shares in list(enumerate(ranks))[:: -(-len(ranks) // _MOST_ROWS)]:
        total = sum(shares.values())
        cells = [f"{seconds / total:>{len(part)}.0%}" for part, seconds in shares.items()]
        lines.append("  ".join([f"{rank:>4}", f"{total:>7.3f}", *cells]))
    return "\n".join(lines)
