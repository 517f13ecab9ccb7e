"""What `megadeep eval` is asked to do, as a config: the run's own, on this layout and this data."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megadeep.checkpoint.manifest import Manifest
from megadeep.config.layout import Layout
from megadeep.config.loading import resolve_config
from megadeep.config.whole import Config
from megadeep.errors import UserError
from megadeep.model.own.trust import require_trust

_SETTABLE = (
    *("parallel.tensor", "parallel.pipeline", "parallel.data", "parallel.expert", "parallel.context"),
    *("train.micro_batch", "train.precision"),
    *("run.device", "run.kernels", "run.attention"),
    *("run.join_seconds", "run.silence_seconds", "run.stall_seconds"),
    *("data.train", "data.valid", "data.valid_samples", "data.seq_len", "data.mask_rate"),
    *(
        "data.token_dtype",
        "data.key",
        "data.pair_keys",
        "data.format",
        "data.encoding",
        "data.special_tokens",
        "data.chat_template",
    ),
)

_LAYER_PASSES = 1 << 25  # of one token, that measuring the layers may cost unless data.valid_samples is given


@dataclass(frozen=True)
class Request:
    checkpoint: str
    data: str | None  # None: the run's validation data
    overrides: Sequence[str]
    trust_code: bool = False
    layers: bool = False  # also measure each layer

    def config(self, manifest: Manifest) -> Config:
        require_trust(manifest.spec.config.own_classes, self.trust_code, self.checkpoint)
        for key in (override.partition("=")[0] for override in self.overrides):
            if ".".join(key.split(".")[:2]) not in _SETTABLE:
                raise UserError(f"eval cannot set {key}; it takes {', '.join(_SETTABLE)}")
        run = manifest.config.get("run", {})
        # A run that asked for a GPU, or for certain kernels, is evaluated on whatever is here.
        device = "cpu" if run.get("device") == "cpu" else "auto"
        run = run | {"device": device, "kernels": "auto", "attention": "auto"}
        settings: dict[str, Any] = manifest.config | {"run": run, "parallel": {}}
        settings["data"] = settings["data"] | {"chat_template": None}  # The checkpoint has kept it.
        settings["train"] = settings["train"] | {"compile": False}  # Only training steps are compiled.
        overrides = list(self.overrides)
        if self.data is not None:
            is_yaml = self.data.startswith(("[", "{")) and not os.path.exists(self.data)
            settings["data"] = settings["data"] | {"train": "/"}
            overrides.append(
                f"data.train={self.data if is_yaml else json.dumps(self.data, ensure_ascii=False)}"
            )
        config = resolve_config(settings, overrides)
        if config.model.positions == "learned" and config.data.seq_len > manifest.spec.context:
            raise UserError(
                f"data.seq_len={config.data.seq_len} is beyond the {manifest.spec.context} positions"
            )
        if self.layers and config.parallel.context > 1:
            raise UserError("--layers needs whole sequences on a rank, so it cannot use parallel.context")
        if self.layers and not any(override.startswith("data.valid_samples=") for override in overrides):
            layers = config.model.layers + config.model.encoder_layers
            affordable = max(1, 2 * _LAYER_PASSES // (layers**2 * config.data.seq_len))
            samples = min(affordable, config.data.valid_samples or affordable)
            return resolve_config(settings, [*overrides, f"data.valid_samples={samples}"])
        return config

    def layout(self, config: Config, launched_ranks: int | None) -> Layout:
        """Returns the layout to evaluate on.

        Unless `parallel.pipeline` is given, a launcher's ranks become stages, so that the largest model fits.
        """
        tensor, pipeline, data = config.parallel.tensor, config.parallel.pipeline, config.parallel.data
        expert, context = config.parallel.expert, config.parallel.context
        if launched_ranks is None:
            return Layout(tensor, pipeline, data or expert, expert, context)
        if not any(override.startswith("parallel.pipeline=") for override in self.overrides):
            spare = max(1, launched_ranks // (tensor * context * (data or expert)))
            most = min(spare, config.model.layers + config.model.encoder_layers)
            pipeline = max(count for count in range(1, most + 1) if spare % count == 0)
        data = data or expert * max(1, launched_ranks // (tensor * context * pipeline * expert))
        layout = Layout(tensor, pipeline, data, expert, context)
        if layout.ranks != launched_ranks:
            raise UserError(
                f"the launcher started {launched_ranks} rank(s), but {layout} needs {layout.ranks}"
            )
        return layout
