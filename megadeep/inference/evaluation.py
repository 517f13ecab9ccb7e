"""One rank's part in `megadeep eval`."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.checkpoint.manifest import Manifest
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates, use_newest_whole
from megadeep.config.data import HOPS
from megadeep.config.layout import BATCH
from megadeep.config.whole import Config
from megadeep.data.build import open_data, open_whole
from megadeep.data.sampling.samples import ValidationSamples
from megadeep.data.tasks import hops
from megadeep.data.tokenizer.core import ByteTokenizer, Tokenizer
from megadeep.engine.evaluation import Evaluator, Observer
from megadeep.engine.hop_errors import HopErrors
from megadeep.errors import UserError
from megadeep.inference.layer_use import measure_layers
from megadeep.inference.loading import load_stage
from megadeep.inference.request import Request
from megadeep.model.cuts import plan_stages
from megadeep.model.own.trial import try_own_classes
from megadeep.model.runtime import Runtime
from megadeep.model.stage import MicroBatch, Stage
from megadeep.parallel.mesh import Mesh
from megadeep.runtime.attention import context_splits
from megadeep.runtime.compute import ComputeRequest, compute_for
from megadeep.runtime.device import fullest_gpu
from megadeep.runtime.launch import Launch
from megadeep.runtime.session import Session, session
from megadeep.train.batches import spread
from megadeep.train.phase import continued_data
from megadeep.world import World

_MARKERS = {"start_id": "start token", "end_id": "end token", "chat_template": "chat template"}
_Samples = tuple[ValidationSamples, dict[str, ValidationSamples]]  # all, and the parts by name


def first_config(request: Request) -> Config:
    """Returns the evaluation's config, from the newest checkpoint whose manifest can be read."""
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
        wanted, shape = ComputeRequest.of(config), (config.train.micro_batch, config.data.seq_len)
        checked = config.data.seq_len, self.launch, world, cache(warn), context_splits(config)
        compute = compute_for(wanted, config.model, *checked)
        mesh = Mesh(layout, world.rank)
        if layout.context > 1 and config.model.ffn_class:
            world.together(lambda: try_own_classes(config.model, shape[1], compute.device, layout.context))
        runtime = Runtime(mesh.tensor_group(), compute.dtype, compute.backend)
        runtime = replace(runtime, expert_group=mesh.expert_group(), context_group=mesh.context_group())

        def load(checkpoint: Checkpoint) -> tuple[Checkpoint, Tokenizer | None, _Samples, Stage]:
            manifest = checkpoint.manifest
            layout.check_vocabulary(manifest.vocabulary.size)
            tokenizer = checkpoint.tokenizer()
            trained = tokenizer and tokenizer.record
            samples = self._samples(request.config(manifest), manifest, tokenizer, warn)
            for name, what in _MARKERS.items():  # Opening prepared data gives the tokenizer those of that.
                if tokenizer and getattr(trained, name) != getattr(tokenizer.record, name):
                    warn(f"the data has another {what} than the model was trained with")
            plan = plan_stages(manifest.spec, mesh.size("pipeline"))[mesh.index("pipeline")]
            return (
                checkpoint,
                tokenizer,
                samples,
                load_stage(checkpoint, plan, runtime, samples[0].has_examples),
            )

        paths = world.on_leader(lambda: candidates(request.checkpoint))
        checkpoint, tokenizer, (samples, parts), stage = use_newest_whole(paths, load, warn, world)
        if stage.spec.packs_examples:  # They may need another attention than text does.
            compute = compute_for(wanted, stage.spec.config, *checked)
        with compute.applied():
            evaluator = Evaluator(stage, mesh, shape)
            evaluator.connect()
            memory = fullest_gpu(compute.device, world)
            errors = HopErrors(stage) if samples.are_hops else None
            loss, targets = self._score(evaluator, samples, errors.add if errors else None)
            wrong = errors.shares(world) if errors else {}
            sets = {name: _measures(*self._score(evaluator, part), tokenizer) for name, part in parts.items()}
            if not targets.any():
                world.together(_nothing_counted)
            layers = (
                measure_layers(stage, samples, mesh, shape, self.met.progressed) if request.layers else []
            )
        return {
            "checkpoint": str(checkpoint.folder),
            "step": checkpoint.manifest.step,
            **_measures(loss, targets, tokenizer),
            **wrong,
            "sets": sets,
            "data": [span.corpus.name for span in samples.spans],
            "sequences": len(samples),
            "sequences_available": sum(samples.order.sizes),
            "notes": [note for span in samples.spans for note in span.corpus.notes],
            "layout": layout.record,
            "device": compute.device.type,
            "precision": compute.precision,
            "kernels": compute.kernels.backend,
            "attention": compute.attention,
            "gpu_memory": memory and memory._asdict(),
            **({"layers": layers} if layers else {}),
        }

    def _score(
        self, evaluator: Evaluator, samples: ValidationSamples, observe: Observer | None = None
    ) -> tuple[float, Tensor]:
        """The summed loss, and how often each id was a counted target."""
        stage, mesh, shape = evaluator.stage, evaluator.mesh, evaluator.shape
        own, count = spread(samples.batch, len(samples), shape[0], mesh.index(*BATCH), mesh.size(*BATCH))
        seen = torch.zeros(stage.spec.vocabulary.size, dtype=torch.int64)

        def batches() -> Iterator[MicroBatch]:
            for inputs, targets in own:
                if stage.plans[-1].last and mesh.index("context", "tensor") == 0:
                    seen.add_(targets[targets >= 0].bincount(minlength=len(seen)))
                yield inputs, targets

        loss, _ = evaluator.summed_loss(batches(), count, on_progress=self.met.progressed, observe=observe)
        dist.all_reduce(seen)
        return loss, seen

    def _samples(
        self, config: Config, manifest: Manifest, tokenizer: Tokenizer | None, warn: Callable[[str], None]
    ) -> _Samples:
        size, arch = manifest.vocabulary.size, config.model.arch
        if self.request.data is not None:
            if config.data.is_hops != (manifest.tokenizer["fingerprint"] == hops.RECORD.fingerprint):
                raise UserError(
                    f"{HOPS} has ids of its own, so the model and --data must both use it or neither"
                )
            return open_whole(config.data, tokenizer, size, arch), {}
        try:
            data = open_data(config.data, config.run.seed, size, arch, tokenizer or ByteTokenizer())
            data = continued_data(data, manifest)
        except UserError as error:
            raise UserError(f"the run's own data cannot be opened, so give --data: {error}") from None
        if data.tokenizer.fingerprint != manifest.tokenizer["fingerprint"]:
            raise UserError("the data does not use the tokenizer that the model was trained with")
        if not len(data.valid):
            raise UserError("the run has no validation data; give --data")
        if manifest.data and data.identity["valid"] != manifest.data.get("valid"):
            warn("the validation data is not what it was in training")
        return data.valid, data.valid_by_name


def _nothing_counted() -> None:
    raise UserError("the data has no token to predict")


def _measures(total: float, targets: Tensor, tokenizer: Tokenizer | None) -> dict[str, Any]:
    tokens, text_bytes = int(targets.sum()), None
    if tokenizer is not None:
        text_bytes = sum(
            count * tokenizer.byte_length(token) for token, count in enumerate(targets.tolist()) if count
        )
    loss = total / tokens if tokens else math.nan
    return {
        "loss": loss,
        "perplexity": float(torch.tensor(loss, dtype=torch.float64).exp()),
        "bits_per_byte": total / math.log(2) / text_bytes if text_bytes else None,
        "tokens": tokens,
        "bytes": text_bytes,
    }
