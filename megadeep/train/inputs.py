"""The user's data and layout, checked before any rank trains."""

import os
from dataclasses import replace
from typing import NamedTuple

import torch

from megadeep.checkpoint.manifest import RunRecord
from megadeep.config.layout import Layout
from megadeep.config.model import ModelConfig
from megadeep.config.ranges import refuse_beyond_fp32
from megadeep.config.whole import Config
from megadeep.data import Data, TokenizerRecord, open_data
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.data.tokenizer.loading import restore_tokenizer, trained_tokenizer
from megadeep.data.user_dataset import Dataset
from megadeep.description.traced import Traces
from megadeep.errors import UserError, blaming
from megadeep.model.own.trial import try_own_classes
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.monitor.trackers import check_installed
from megadeep.optim.lr_schedule import try_schedule
from megadeep.optim.patterns import check_patterns
from megadeep.optim.scaling import Scaling
from megadeep.optim.trial import try_optimizer
from megadeep.runtime import agreement
from megadeep.runtime.session import Session
from megadeep.runtime.torch_settings import torch_settings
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
    run: RunRecord
    is_partial: bool = False  # They are another model's, and only some of them are loaded.

    def context_for(self, model: ModelConfig) -> int:
        """The longest sequences that they were trained on, if that says anything about this model."""
        spec = self.run.spec
        return 0 if self.is_partial and spec.config.positions != model.positions else spec.context

    def stands_in_for(self, key: str, path: str | None) -> bool:
        """Whether that `data` key names the weights' own file, which has since been moved or deleted."""
        if path is None or not os.path.isabs(path) or os.path.exists(path):
            return False
        return os.path.basename(path) == os.path.basename(self.run.config["data"][key] or "")

    def tokenizer_for(self, setting: str) -> Tokenizer | None:
        if self.stands_in_for("tokenizer", setting):
            return restore_tokenizer(self.tokenizer)
        with blaming("data.tokenizer"):
            return trained_tokenizer(setting, self.tokenizer)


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
        refuse_beyond_fp32(config, learned.run.config if learned else None)
        tokenizer = learned.tokenizer_for(config.data.tokenizer) if learned and data is None else None
        read = config
        if learned and learned.stands_in_for("chat_template", config.data.chat_template):
            read = config.model_copy(update={"data": config.data.model_copy(update={"chat_template": None})})
        return checked_inputs(read, world.size, dataset, tokenizer, data)

    layout, data = world.together(opened, alike=True)
    had = learned and learned.tokenizer.chat_template
    if had and had != data.tokenizer.chat_template and config.data.chat_template is None:
        session.console.warn(
            "the prepared chats have another template than the weights, and it replaces theirs; to keep "
            "that, prepare the chats with the checkpoint's tokenizer"
        )
    agreement.check_same(agreement.contents(data), world, hosts)
    world.together(lambda: agreement.check_tensor_groups(layout, hosts))
    context = learned.context_for(config.model) if learned else 0
    spec = ModelSpec(
        config.model,
        vocabulary_of(data),
        config.data.seq_len,
        longest_context=context,
        freeze=config.train.freeze,
    )
    spec = replace(spec, traces=_tried(spec_for(data, spec), layout, session))
    world.together(lambda: check_optimizer(config, spec, session.device))
    check_memory(config, spec_for(data, spec), layout, session.device, world, session.console.warn)
    record = RunRecord(
        megadeep=__version__,
        config=config.sections(),
        phases=[phase.model_dump(mode="json", exclude_none=True) for phase in config.phases],
        layout=layout.record,
        vocabulary=spec.vocabulary,
        tokenizer=data.tokenizer.to_json(),
        data=data.identity,
        longest_context=context,
        traces=spec.traces,
        imported=learned and learned.run.imported,
        constants={depth.stack: spec.constants_of(depth) for depth in config.model.stacks},
    )
    multipliers = learned.run.scaling.groups if learned and not learned.is_partial else None
    scaling = world.together(lambda: Scaling.new(spec, config.optimizer, stored=multipliers))
    return Opened(layout, data, record.with_scaling(scaling))


def check_optimizer(config: Config, spec: ModelSpec, device: torch.device) -> None:
    """Checks the patterns over tensor names, and tries the user's optimizer and schedule."""
    optimizer, train = config.optimizer, config.train
    check_patterns(spec, optimizer)
    if optimizer.has_own_class:
        try_optimizer(optimizer, device)
    if optimizer.has_own_schedule:
        try_schedule(optimizer, train.steps or -(-(train.tokens or 0) // config.tokens_per_step))


def _tried(spec: ModelSpec, layout: Layout, session: Session) -> Traces:
    """Each rank tries the user's classes. All take rank 0's traces, so that they cut the same stages."""
    if not spec.config.own_classes:
        return Traces()
    with torch_settings(False, "auto"):
        tried = session.world.together(
            lambda: try_own_classes(spec.config, spec.seq_len, session.device, layout.context)
        )
    for warning in tried.warnings:
        session.console.warn(warning)
    return session.world.on_leader(lambda: tried.traces)


def checked_inputs(
    config: Config,
    launched_ranks: int | None,
    dataset: Dataset | None = None,
    tokenizer: Tokenizer | None = None,
    data: Data | None = None,
) -> tuple[Layout, Data]:
    """`data` is the config's own, if that is open already."""
    layout = config.layout(launched_ranks)
    check_installed(config.monitor)
    data = data or checked_data(config, dataset, tokenizer)
    layout.check_vocabulary(data.vocab_size)
    return layout, data


def checked_data(config: Config, dataset: Dataset | None = None, tokenizer: Tokenizer | None = None) -> Data:
    """Opens the data, and checks it against the model. `tokenizer` stands in for data.tokenizer."""
    model = config.model
    data = open_data(config.data, config.run.seed, model.vocab_size, model.arch, tokenizer, dataset)
    if not config.model.attend_across_documents and data.tokenizer.end_id is None:
        raise UserError("model.attend_across_documents=false needs a data.tokenizer that has an end token")
    return data


def spec_for(data: Data, spec: ModelSpec) -> ModelSpec:
    """The model as it runs on this data."""
    return spec.for_examples() if data.has_examples else spec


def vocabulary_of(data: Data) -> VocabularySpec:
    return VocabularySpec(data.vocab_size, data.tokenizer.end_id, data.vocabulary.pad_id)
