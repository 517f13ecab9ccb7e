"""A new run folder with one checkpoint, written a few tensors at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from megadeep.checkpoint.files import flush_folder, named_failure
from megadeep.checkpoint.identity import Identity, new_id
from megadeep.checkpoint.manifest import Manifest, RunRecord, write_manifest
from megadeep.checkpoint.rank_file import Contribution, RankFile, merged
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store
from megadeep.config.loading import phase_configs, resolve_config
from megadeep.export.folder import new_folder
from megadeep.model.own.trust import require_trust
from megadeep.model.spec import ModelSpec
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import Shard
from megadeep.train.history import settle
from megadeep.train.run_folder import RunFolder

ELEMENTS_PER_FILE = 1 << 24


def moved_settings(saved: Manifest, out: Path) -> dict[str, dict[str, Any]]:
    """The stored settings, for a new run in `out`."""
    train: dict[str, Any] = {"init_from": None, "init_partial": False, "branch_from": None}
    if (saved.config["train"]["stop_after"] or 0) <= saved.step:
        train["stop_after"] = None
    train["profile"] = [step for step in saved.config["train"]["profile"] if step > saved.step]
    changes: dict[str, dict[str, Any]] = {
        "run": {"dir": str(out)},
        "train": train,
        "checkpoint": {"mirror": None},
    }
    return {section: keys | changes.get(section, {}) for section, keys in saved.config.items()}


def require_trust_in_settings(checkpoint: Checkpoint, trust_code: bool) -> None:
    """The new folder's config takes over each class that the checkpoint names, and training imports them."""
    saved = checkpoint.manifest
    configs = phase_configs(resolve_config(saved.config | {"phases": saved.phases}, []))
    own_code = dict.fromkeys(setting for config in configs for setting in config.own_code)
    require_trust(list(own_code), trust_code, checkpoint.folder)


def continuing(saved: Manifest, record: RunRecord) -> dict[str, Any]:
    """The manifest's fields for a run that goes on from `saved` with other weights."""
    # The losses and gradient norms that spike recovery knows were another model's.
    callbacks = {name: state for name, state in saved.callbacks.items() if name != "megadeep.SpikeRecovery"}
    states = {
        "skipped": saved.skipped,
        "callbacks": callbacks,
        "history": {"defaults": saved.history.defaults},
    }
    return saved.progress.model_dump() | record.model_dump(mode="json") | states


@contextmanager
def new_run(
    out: Path,
    fields: dict[str, Any],
    tokenizer_definition: bytes | None,
    shards: list[Shard],
    state_of: Callable[[list[Shard]], list[OptimizerShard]],
) -> Iterator[tuple[RunFolder, Checkpoint]]:
    """The folder appears when the block ends. `state_of` gets a file's worth of `shards` at a time.

    Its config names its checkpoint in `train.init_from`, so a run from that config in another folder starts
    from these weights too. The checkpoint is a milestone, so nothing prunes it.
    """
    step, identity = fields["step"], Identity.new(out)
    train = fields["config"]["train"] | {"init_from": str(Store(out).path(step))}
    config = resolve_config(fields["config"] | {"train": train, "phases": fields["phases"]}, [])
    history = settle(config, None, weights_only=False, resumes=False).history
    fields = fields | {
        "config": config.sections(),
        "run_id": identity.id,
        "checkpoint_id": new_id(),
        "history": history.model_dump(mode="json") | fields.get("history", {}),
        "milestones": [step],
    }
    with new_folder(out) as scratch, closing(RunFolder(scratch)) as run:
        folder = Store(scratch).path(step)
        with named_failure("create", folder):
            folder.mkdir(parents=True)

        def written(number: int, group: list[Shard]) -> Contribution:
            file = RankFile(number, state_of(group))
            return file.write(folder, file.live)

        files, tensors = merged([written(number, group) for number, group in enumerate(_groups(shards))])
        write_manifest(folder, fields, files, tensors, tokenizer_definition)
        for path in (folder, folder.parent):
            flush_folder(path)
        run.write_identity(identity)
        run.write_config(config)
        yield run, Checkpoint(folder)


def whole_tensors(spec: ModelSpec) -> list[Shard]:
    return [Shard.of(tensor) for tensor in spec.tensors()]


def in_parts(shard: Shard) -> list[Shard]:
    """A whole tensor, cut so that each part fits a file."""
    starts = shard.span[::ELEMENTS_PER_FILE]
    return [replace(shard, span=shard.span[start : start + ELEMENTS_PER_FILE]) for start in starts]


def _groups(shards: list[Shard]) -> Iterator[list[Shard]]:
    group: list[Shard] = []
    elements = 0
    for shard in shards:
        if group and elements + len(shard.span) > ELEMENTS_PER_FILE:
            yield group
            group, elements = [], 0
        group.append(shard)
        elements += len(shard.span)
    yield group
