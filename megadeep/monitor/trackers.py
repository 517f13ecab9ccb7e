"""Writes metrics to TensorBoard and Weights & Biases. A tracker that fails never ends a run."""

import statistics
import uuid
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from megadeep.config.training import MonitorConfig
from megadeep.errors import UserError

_WANDB_PATIENCE_SECONDS = 60


class Tracker(Protocol):
    def start(self, step: int) -> None:
        """Starts logging after `step`. A rollback calls it again, to supersede what was logged later."""

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


def check_installed(config: MonitorConfig) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(config, package) and find_spec(package) is None:
            raise UserError(f"monitor.{package} needs a package that is missing: pip install {package}")


class Trackers:
    def __init__(
        self, config: MonitorConfig, folder: Path, settings: dict[str, Any], warn: Callable[[str], None]
    ) -> None:
        self.warn = warn
        self.active: dict[str, Tracker] = {}
        if config.tensorboard:
            self.active["TensorBoard"] = _TensorBoard(folder / "tensorboard")
        if config.wandb:
            self.active["Weights & Biases"] = _WeightsAndBiases(config.wandb, folder, settings)

    def start(self, step: int) -> None:
        self._each(lambda tracker: tracker.start(step))

    def log(self, metrics: dict[str, Any], layers: list[dict[str, Any]]) -> None:
        if not self.active:
            return
        values = {name: value for name, value in metrics.items() if name != "step"}
        for signal in layers[0].keys() - {"stack", "layer", "expert_tokens"} if layers else ():
            for summary in (min, statistics.median, max):
                values[f"layers/{signal}_{summary.__name__}"] = summary(row[signal] for row in layers)
        mixtures = [tokens for row in layers if any(tokens := row.get("expert_tokens", ()))]
        for extreme in (min, max) if mixtures else ():
            loads = (extreme(tokens) / statistics.fmean(tokens) for tokens in mixtures)
            values[f"layers/expert_load_{extreme.__name__}"] = extreme(loads)
        self._each(lambda tracker: tracker.log(metrics["step"], values))

    def close(self) -> None:
        self._each(lambda tracker: tracker.close())

    def _each(self, action: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self.active.items()):
            try:
                action(tracker)
            except Exception as error:
                del self.active[name]
                self.warn(f"logging to {name} has failed, and training continues without it: {error}")


class _TensorBoard:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writer: Any = None

    def start(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        self.writer = SummaryWriter(str(self.folder), purge_step=step + 1, max_queue=1000, flush_secs=10)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()


class _WeightsAndBiases:
    def __init__(self, project: str, folder: Path, settings: dict[str, Any]) -> None:
        self.project, self.folder, self.settings = project, folder, settings
        self.run: Any = None

    def start(self, step: int) -> None:
        if self.run is not None:
            return
        import wandb

        if not (id_file := self.folder / "wandb-id").exists():
            id_file.write_text(uuid.uuid4().hex)
        patience = _WANDB_PATIENCE_SECONDS
        self.run = wandb.init(
            project=self.project,
            name=self.folder.name,
            id=id_file.read_text().strip(),
            resume="allow",
            dir=self.folder,
            config=self.settings,
            settings=wandb.Settings(
                console="off", init_timeout=patience, login_timeout=patience, finish_timeout=patience
            ),
        )
        self.run.define_metric("*", step_metric="step")  # Its own step counter cannot go back.

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log(values | {"step": step})

    def close(self) -> None:
        self.run.finish()
