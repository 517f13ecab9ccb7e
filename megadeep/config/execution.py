"""The settings that say how a run is carried out and watched. Any other makes it another experiment."""

from collections.abc import Iterable

# A key that is added later is not listed, and so keeps runs apart until someone has decided otherwise.
_EXECUTION = (
    *("parallel", "checkpoint", "run.dir", "run.kernels", "run.attention"),
    *("run.join_seconds", "run.silence_seconds", "run.stall_seconds"),
    *("train.micro_batch", "train.compile", "train.cuda_graphs", "train.deterministic", "train.profile"),
    *("train.eval_every", "train.stop_after", "train.stop_minutes"),
    *("monitor.layers_every", "monitor.tensorboard", "monitor.wandb"),
)


def is_execution_setting(key: str, others: Iterable[str] = ()) -> bool:
    """Takes a dotted key. `others` are further sections or keys that the caller counts as such."""
    return any(key == name or key.startswith(f"{name}.") for name in (*_EXECUTION, *others))
