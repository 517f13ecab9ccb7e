"""Keeps validation text out of what is trained on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, permutations
from typing import NamedTuple

from megadeep.data.content import Content, stem
from megadeep.data.corpus import Corpus
from megadeep.errors import UserError

_MOST_ALIKE = 16  # An opening or an ending that more files share is boilerplate, such as a licence.
_LEAST_TOKENS = 272  # A shorter file has too few tokens for a full `Content.head`.


class _Piece(NamedTuple):
    """A shard, or one of the text files in it."""

    corpus: Corpus
    name: str
    first: int
    content: Content


def check_separate(train: Sequence[Corpus], valid: Sequence[Corpus], share: float) -> None:
    """Refuses validation text that would be trained on. `share` is set aside of each of `train`."""
    train_files: dict[str, str] = {}
    for corpus in train:
        if repeated := [path for path in corpus.files if path in train_files]:
            raise UserError(f"data.train: {min(repeated)} is in two sources; list it once, with more weight")
        train_files |= corpus.files
    if share:
        _refuse_shared_files(train, share)
    path_of_content = {content: path for path, content in train_files.items()}
    name_of_origin = {origin: corpus.name for corpus in train for origin in corpus.origins}
    for corpus in valid:
        for path, content in corpus.files.items():
            if content in path_of_content:
                twin = "is also" if path in train_files else f"has the content of {path_of_content[content]}"
                raise UserError(f"data.valid: {path} {twin} in data.train; validation data must be separate")
        if shared := [name_of_origin[origin] for origin in corpus.origins if origin in name_of_origin]:
            raise UserError(
                f"data.valid: {corpus.name} shares an input file with {min(shared)} in data.train; "
                "validation data must be separate"
            )
    _refuse_cuts(train, valid, share)


def _refuse_shared_files(train: Sequence[Corpus], share: float) -> None:
    """Refuses different shards that share an input file, as one might train on what the other holds out."""
    holders: dict[str, Corpus] = {}
    for corpus in train:
        for file in (*corpus.origins, *corpus.files.values()):
            if (other := holders.setdefault(file, corpus)).content.fingerprint != corpus.content.fingerprint:
                raise UserError(
                    f"data.valid={share}: {other.name} and {corpus.name} share an input file, so the end "
                    "that one sets aside could be trained on through the other. Keep that file in one of "
                    "them, or set data.valid to the path of separate data"
                )


def _refuse_cuts(train: Sequence[Corpus], valid: Sequence[Corpus], share: float) -> None:
    held_out = set(map(id, valid))
    for short, long in _cuts([*train, *valid] if valid or share else []):
        found = f"{short.name} is the beginning or the end of {long.name}"
        count = sum(id(piece.corpus) in held_out for piece in (short, long))
        if count == 1:
            raise UserError(f"data.valid: {found}; validation data must be separate from data.train")
        if not count and share:
            raise UserError(
                f"data.valid={share}: {found}, so the end that one sets aside could be trained on through "
                "the other. Keep that text in one of them, or set data.valid to the path of separate data"
            )


def _cuts(corpora: Sequence[Corpus]) -> Iterator[tuple[_Piece, _Piece]]:
    """Yields each (short, long) pair from different corpora in which `long` begins or ends with `short`."""
    alike: dict[tuple[bool, str], list[_Piece]] = defaultdict(list)
    for corpus in corpora:
        contents = corpus.parts or (corpus.content,)
        firsts = accumulate((content.tokens for content in contents), initial=0)
        names = corpus.files if corpus.parts else (corpus.name,)
        for name, first, content in zip(names, firsts, contents, strict=False):
            if content.tokens >= _LEAST_TOKENS:
                for key in ((False, content.head), (True, content.tail)):
                    alike[key].append(_Piece(corpus, name, first, content))
    for (at_the_end, _), pieces in alike.items():
        for short, long in permutations(pieces, 2) if len(pieces) <= _MOST_ALIKE else ():
            room = long.content.tokens - short.content.tokens
            if room > 0 and short.corpus.content.fingerprint != long.corpus.content.fingerprint:
                there = stem(long.corpus.tokens, long.first + room * at_the_end, short.content.tokens)
                if there == short.content.stem:
                    yield short, long
