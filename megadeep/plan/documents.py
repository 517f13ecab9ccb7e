"""How long the documents are, where attention stays within each."""

from typing import TYPE_CHECKING, NamedTuple

from megadeep.config.whole import Config
from megadeep.errors import UserError

if TYPE_CHECKING:
    from megadeep.data.build import Data

_SAMPLED_TOKENS, _FEWEST_SEQUENCES, _MOST_SEQUENCES = 1 << 22, 64, 1024


class Documents(NamedTuple):
    length: int  # see `typical_length`
    origin: str


def documents_of(config: Config) -> Documents | None:
    """There are none if attention crosses them. Without the data, each is taken to fill a sequence."""
    if config.model.attend_across_documents:
        return None
    from megadeep.data.build import open_data

    model, seq_len = config.model, config.data.seq_len
    try:
        data = open_data(config.data, config.run.seed, model.vocab_size, model.arch)
    except UserError as error:
        return Documents(seq_len, f"an assumption that each fills a sequence, the slowest case ({error})")
    if data.tokenizer.end_id is None:
        raise UserError("model.attend_across_documents=false needs a data.tokenizer that has an end token")
    return Documents(typical_length(data, config), f"a sample of {_sampled(seq_len):,} sequences")


def typical_length(data: "Data", config: Config) -> int:
    """The length of a token's document within its sequence, on average over a sample of tokens.

    Attention's work grows with the square of a length, so documents that were all this long would take as
    much as the real ones. Their plain mean would be far too short.
    """
    import numpy as np

    squares, count = 0, _sampled(config.data.seq_len)
    for number in range(count):
        (tokens,) = data.train.batch([number]).inputs
        # As in model/documents.py, which needs torch.
        if tokens[0] < 0:
            starts = np.flatnonzero(tokens < 0)
        else:
            starts = np.flatnonzero(tokens == data.tokenizer.end_id) + (config.model.arch != "decoder")
        squares += int(np.square(np.diff(starts, prepend=0, append=len(tokens))).sum())
    return round(squares / (count * config.data.seq_len))


def _sampled(seq_len: int) -> int:
    return min(max(_SAMPLED_TOKENS // seq_len, _FEWEST_SEQUENCES), _MOST_SEQUENCES)
