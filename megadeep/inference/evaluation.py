"""One rank's part in `megadeep eval`."""

import functools
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from megadeep.checkpoint.manifest import Manifest
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates, use_newest_whole
from megadeep.config.whole import Config
from megadeep.data.build import open_data, open_whole
from megadeep.data.sampling.samples import ValidationSamples
from megadeep.data.tokenizer.core import ByteTokenizer, Tokenizer
from megadeep.errors import UserError
from megadeep.inference.loading import load_stage
from megadeep.inference.request import Request
from megadeep.inference.scoring import Totals, score
from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.stage import Stage
from megadeep.parallel.groups import tensor_group
from megadeep.parallel.world import World
from megadeep.runtime.compute import choose_dtype, choose_kernels
from megadeep.runtime.device import choose_device
from megadeep.runtime.launch import Launch
from megadeep.runtime.session import Session, session


def first_config(request: Request) -> Config:
    """From the newest manifest that can be read."""
    paths = candidates(request.checkpoint)
    return use_newest_whole(paths, lambda found: request.config(found.manifest), lambda _: None, World())


def evaluate(request: Request, launch: Launch) -> dict[str, Any] | None:
    """The result, on the leader. On a failure it reports and ends the process."""
    load_config = functools.cache(lambda: first_config(request))
    with session(launch, lambda: load_config().run) as met:
        result = _Evaluation(request, launch, met).run(met.world.together(load_config))
    return result if met.world.leads else None


@dataclass
class _Evaluation:
    request: Request
    launch: Launch
    met: Session

    def run(self, config: Config) -> dict[str, Any]:
        request, world, warn = self.request, self.met.world, self.met.console.warn
        layout = world.together(lambda: request.layout(config, self.launch.size))
        device = world.together(lambda: choose_device(config.run.device, self.launch))
        dtype = world.together(lambda: choose_dtype(config.train.precision, device, world))
        kernels = world.together(
            lambda: choose_kernels(config.run.kernels, config.model, device, dtype, world, warn)
        )
        runtime = Runtime(tensor_group(layout, world.rank), dtype, kernels.backend)

        def load(checkpoint: Checkpoint) -> tuple[Checkpoint, Tokenizer | None, ValidationSamples, Stage]:
            manifest = checkpoint.manifest
            if manifest.vocabulary.size < layout.tensor:
                raise UserError(f"parallel.tensor={layout.tensor} is more than the vocabulary's ids")
            tokenizer = checkpoint.tokenizer()
            samples = self._samples(request.config(manifest), manifest, tokenizer, warn)
            plan = plan_stages(manifest.spec, layout.pipeline)[layout.stage_of(world.rank)]
            return (
                checkpoint,
                tokenizer,
                samples,
                load_stage(checkpoint, manifest.spec, plan, runtime, device),
            )

        paths = world.on_leader(lambda: candidates(request.checkpoint))
        checkpoint, tokenizer, samples, stage = use_newest_whole(paths, load, warn, world)
        totals = score(stage, samples, config.train.micro_batch, layout, device, world, self.met.progressed)
        if not totals.targets.any():
            world.together(_nothing_counted)
        return {
            "checkpoint": str(checkpoint.folder),
            "step": checkpoint.manifest.step,
            **_measures(totals, tokenizer),
            "data": [span.corpus.name for span in samples.spans],
            "sequences": len(samples),
            "sequences_available": sum(samples.order.sizes),
            "notes": [note for span in samples.spans for note in span.corpus.notes],
            "layout": asdict(layout),
            "device": device.type,
            "precision": "bf16" if dtype == torch.bfloat16 else "fp32",
            "kernels": kernels.backend,
        }

    def _samples(
        self, config: Config, manifest: Manifest, tokenizer: Tokenizer | None, warn: Callable[[str], None]
    ) -> ValidationSamples:
        size, arch = manifest.vocabulary.size, config.model.arch
        if self.request.data is not None:
            return open_whole(config.data, tokenizer, size, arch)
        try:
            data = open_data(config.data, config.run.seed, size, arch, tokenizer or ByteTokenizer())
        except UserError as error:
            raise UserError(f"the run's own data cannot be opened, so give --data: {error}") from None
        if data.tokenizer.fingerprint != manifest.tokenizer["fingerprint"]:
            raise UserError("the data does not use the tokenizer that the model was trained with")
        if not len(data.valid):
            raise UserError("the run held no data out; give --data")
        if data.identity["valid"] != manifest.data.get("valid"):
            warn("the held-out data is not what it was in training")
        return data.valid


def _nothing_counted() -> None:
    raise UserError("the data has no token to predict")


def _measures(totals: Totals, tokenizer: Tokenizer | None) -> dict[str, Any]:
    tokens, text_bytes = int(totals.targets.sum()), None
    if tokenizer is not None:
        ids = np.flatnonzero(totals.targets).tolist()
        text_bytes = sum(int(totals.targets[token]) * tokenizer.byte_length(token) for token in ids)
    loss = totals.loss / tokens
    return {
        "loss": loss,
        "perplexity": float(torch.tensor(loss, dtype=torch.float64).exp()),
        "bits_per_byte": totals.loss / math.log(2) / text_bytes if text_bytes else None,
        "tokens": tokens,
        "bytes": text_bytes,
    }
