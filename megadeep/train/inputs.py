"""The user's data and layout, checked before any rank trains."""

from megadeep.config.whole import Config
from megadeep.data import Data, TokenizerRecord, open_data
from megadeep.data.tokenizer.loading import restore_tokenizer
from megadeep.data.user_dataset import Dataset
from megadeep.errors import UserError
from megadeep.model.spec import VocabularySpec
from megadeep.monitor.trackers import check_installed
from megadeep.parallel.layout import Layout


def checked_inputs(
    config: Config,
    launched_ranks: int | None,
    dataset: Dataset | None = None,
    tokenizer: TokenizerRecord | None = None,
) -> tuple[Layout, Data]:
    layout = Layout(config.parallel.tensor, config.parallel.pipeline, config.data_degree(launched_ranks))
    check_installed(config.monitor)
    data = checked_data(config, dataset, tokenizer)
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


def vocabulary_of(data: Data) -> VocabularySpec:
    return VocabularySpec(data.vocab_size, data.tokenizer.end_id, data.vocabulary.pad_id)
