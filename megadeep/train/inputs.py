"""The user's data and layout, checked before any rank trains."""

from megadeep.config.whole import Config
from megadeep.data import Data, open_data
from megadeep.errors import UserError
from megadeep.model.spec import VocabularySpec
from megadeep.monitor.trackers import check_installed
from megadeep.parallel.layout import Layout


def checked_inputs(config: Config, launched_ranks: int | None) -> tuple[Layout, Data]:
    layout = Layout(config.parallel.tensor, config.parallel.pipeline, config.data_degree(launched_ranks))
    check_installed(config.monitor)
    data = checked_data(config)
    if data.vocab_size < layout.tensor:
        raise UserError(
            f"parallel.tensor={layout.tensor} is more than the vocabulary's {data.vocab_size} ids"
        )
    return layout, data


def checked_data(config: Config) -> Data:
    data = open_data(config.data, config.run.seed, config.model.vocab_size, config.model.arch)
    if not config.model.attend_across_documents and data.tokenizer.end_id is None:
        raise UserError("model.attend_across_documents=false needs a data.tokenizer that has an end marker")
    return data


def vocabulary_of(data: Data) -> VocabularySpec:
    return VocabularySpec(data.vocab_size, data.tokenizer.end_id, data.vocabulary.pad_id)
