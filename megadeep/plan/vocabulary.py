"""The vocabulary's size before the data is at hand."""

from contextlib import suppress

from megadeep.config.whole import Config
from megadeep.errors import UserError

ASSUMED_SIZE = 50_304


def vocabulary_size(config: Config) -> tuple[int, str]:
    """The size, and where it came from. No text is tokenised."""
    if config.model.vocab_size:
        return config.model.vocab_size, "model.vocab_size"
    from megadeep.data.build import vocabulary_unread

    with suppress(UserError):
        if vocabulary := vocabulary_unread(config.data, config.model.arch):
            return vocabulary.size, vocabulary.origin
    return (
        ASSUMED_SIZE,
        "an assumption, since neither the data nor a tokenizer is at hand; set model.vocab_size",
    )
