"""Building a trainer's parts. Each function is collective, and fails on all ranks with one message."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, NamedTuple

from megadeep.checkpoint.manifest import RunRecord
from megadeep.config.whole import Config
from megadeep.data import Data, TokenizerRecord
from megadeep.data.user_dataset import Dataset
from megadeep.model.spec import ModelSpec
from megadeep.optim.scaling import Scaling
from megadeep.parallel.layout import Layout
from megadeep.runtime import agreement
from megadeep.runtime.compute import choose_compute
from megadeep.runtime.process_group import outlast_heartbeat
from megadeep.runtime.session import Session
from megadeep.train.callback import Callback, CallbackList, States, import_callback
from megadeep.train.callbacks import with_built_in
from megadeep.train.inputs import checked_inputs, spec_for, vocabulary_of
from megadeep.train.memory_check import check_memory
from megadeep.version import __version__

if TYPE_CHECKING:
    from megadeep.engine.engine import Engine


class Opened(NamedTuple):
    layout: Layout
    data: Data
    record: RunRecord  # what a checkpoint would say of a new run on them

    @property
    def spec(self) -> ModelSpec:
        return spec_for(self.data, self.record.spec)


def open_inputs(
    config: Config,
    dataset: Dataset | None,
    session: Session,
    tokenizer: TokenizerRecord | None = None,
    data: Data | None = None,
) -> Opened:
    world, hosts = session.world, session.hosts
    layout, data = world.together(
        lambda: checked_inputs(config, world.size, dataset, tokenizer, data), alike=True
    )
    agreement.check_same(agreement.contents(data), world, hosts)
    world.together(lambda: agreement.check_tensor_groups(layout.tensor, hosts))
    spec = ModelSpec(config.model, vocabulary_of(data), config.data.seq_len)
    check_memory(config, spec_for(data, spec), layout, session.device, world, session.console.warn)
    record = RunRecord(
        megadeep=__version__,
        config=config.sections(),
        phases=[phase.model_dump(mode="json", exclude_none=True) for phase in config.phases],
        layout=asdict(layout),
        vocabulary=spec.vocabulary,
        tokenizer=data.tokenizer.to_json(),
        data=data.identity,
        constants={depth.stack: spec.constants_of(depth) for depth in config.model.stacks},
    )
    return Opened(layout, data, record.with_scaling(Scaling.new(config.model, config.optimizer)))


def open_callbacks(
    config: Config, given: Sequence[Callback], first_states: States, session: Session, mirror: Callback | None
) -> CallbackList:
    """The user's callbacks among ours."""

    def gather() -> CallbackList:
        users = [*map(import_callback, config.train.callbacks), *given]
        return CallbackList(with_built_in(users, mirror), users, first_states, session.console)

    callbacks = session.world.together(gather)
    agreement.check_same({"the callbacks": list(callbacks.named)}, session.world, session.hosts)
    return callbacks


def build_engine(config: Config, opened: Opened, session: Session) -> "Engine":
    """Builds this rank's stage and optimizer, for as long as the session's resources last."""
    config = config.model_copy(update={"model": opened.spec.config})
    compute = choose_compute(config, session.launch, session.world, session.console.warn)
    session.resources.enter_context(compute.applied())

    from megadeep.engine.engine import Engine  # DeepSpeed chatters, and picks its device, as it is imported.

    sections = config.parallel, config.train, config.optimizer
    engine = Engine(opened.spec, opened.layout, *sections, compute, opened.record.scaling)
    outlast_heartbeat(config.run)
    return engine
