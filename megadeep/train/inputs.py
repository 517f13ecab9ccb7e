"""The user's data and layout, checked before any rank trains."""

import os

from megadeep.checkpoint.url import Url
from megadeep.config.whole import Config
from megadeep.data import Data, TokenizerRecord, open_data
from megadeep.data.tokenizer.loading import restore_tokenizer
from megadeep.data.user_dataset import Dataset
from megadeep.errors import UserError, blaming
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.monitor.trackers import check_installed
from megadeep.parallel.layout import Layout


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


def check_mirror(config: Config) -> None:
    if (mirror := config.checkpoint.mirror) is None:
        return
    with blaming("checkpoint.mirror"):
        Url(mirror).check_protocol()
        if os.path.realpath(mirror.removeprefix("file://")) == os.path.realpath(config.run.dir):
            raise UserError("it is the run folder itself")


def spec_for(data: Data, spec: ModelSpec) -> ModelSpec:
    """The model as it runs on this data."""
    return spec.for_examples() if data.has_examples else spec


def vocabulary_of(data: Data) -> VocabularySpec:
    return VocabularySpec(data.vocab_size, data.tokenizer.end_id, data.vocabulary.pad_id)
