"""The user's data and layout, checked before any rank trains."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import NamedTuple

from megadeep.checkpoint.manifest import RunRecord
from megadeep.config.whole import Config
from megadeep.data import Data, TokenizerRecord, open_data
from megadeep.data.tokenizer.loading import restore_tokenizer
from megadeep.data.user_dataset import Dataset
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.monitor.trackers import check_installed
from megadeep.multipliers import Multipliers
from megadeep.optim.scaling import Scaling
from megadeep.parallel.layout import Layout
from megadeep.runtime import agreement
from megadeep.runtime.session import Session
from megadeep.train.memory_check import check_memory
from megadeep.version import __version__


class Opened(NamedTuple):
    layout: Layout
    data: Data
    record: RunRecord  # what a checkpoint would say of a run on them

    @property
    def spec(self) -> ModelSpec:
        return spec_for(self.data, self.record.spec)


class Learned(NamedTuple):
    """What weights that have been trained bring with them."""

    tokenizer: TokenizerRecord
    tokenizer_setting: str  # the data.tokenizer that it came from
    multipliers: Mapping[str, Multipliers]

    def stands_in_for(self, setting: str) -> bool:
        """Whether the setting names this tokenizer's file, which has since been moved or deleted."""
        is_gone = os.path.isabs(setting) and not os.path.exists(setting)
        return is_gone and os.path.basename(setting) == os.path.basename(self.tokenizer_setting)


def open_inputs(
    config: Config,
    dataset: Dataset | None,
    session: Session,
    learned: Learned | None = None,
    data: Data | None = None,
) -> Opened:
    """Collective. `data` is the config's own, if that is open already."""
    world, hosts = session.world, session.hosts

    def opened() -> tuple[Layout, Data]:
        stored = learned.tokenizer if learned else None
        if learned and learned.stands_in_for(config.data.tokenizer):
            return checked_inputs(config, world.size, dataset, stored, data)
        layout, found = checked_inputs(config, world.size, dataset, None, data)
        is_the_same = stored is not None and stored.fingerprint == found.tokenizer.fingerprint
        if stored and is_the_same and stored.end_id != found.tokenizer.end_id:  # The weights know that end.
            return checked_inputs(config, world.size, dataset, stored)
        return layout, found

    layout, data = world.together(opened, alike=True)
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
    multipliers = learned.multipliers if learned else None
    scaling = world.together(lambda: Scaling.new(config.model, config.optimizer, stored=multipliers))
    return Opened(layout, data, record.with_scaling(scaling))


def checked_inputs(
    config: Config,
    launched_ranks: int | None,
    dataset: Dataset | None = None,
    tokenizer: TokenizerRecord | None = None,
    data: Data | None = None,
) -> tuple[Layout, Data]:
    """`data` is the config's own, if that is open already."""
    layout = Layout(config.parallel.tensor, config.parallel.pipeline, config.data_degree(launched_ranks))
    check_installed(config.monitor)
    data = data or checked_data(config, dataset, tokenizer)
    if data.vocab_size < layout.tensor:
        raise UserError(
            f"parallel.tensor={layout.tensor} is more than the vocabulary's {data.vocab_size} ids"
        )
    return layout, data


def checked_data(
    config: Config, dataset: Dataset | None = None, tokenizer: TokenizerRecord | None = None
) -> Data:
    """Opens the data, and checks it against the model. `tokenizer` stands in for data.tokenizer."""
    model, stored = config.model, restore_tokenizer(tokenizer) if tokenizer else None
    data = open_data(config.data, config.run.seed, model.vocab_size, model.arch, stored, dataset)
    if not config.model.attend_across_documents and data.tokenizer.end_id is None:
        raise UserError("model.attend_across_documents=false needs a data.tokenizer that has an end token")
    return data


def spec_for(data: Data, spec: ModelSpec) -> ModelSpec:
    """The model as it runs on this data."""
    return spec.for_examples() if data.has_examples else spec


def vocabulary_of(data: Data) -> VocabularySpec:
    return VocabularySpec(data.vocab_size, data.tokenizer.end_id, data.vocabulary.pad_id)
