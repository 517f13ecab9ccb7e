"""`trainer.score`: checks what a hook has passed on each rank, and has the live model score it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from megadeep.data.batch import Tokens
from megadeep.engine.scores import log_probabilities
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec
from megadeep.runtime.session import Session
from megadeep.train.phase import Phase


def score(phase: Phase, session: Session, given: Iterable[Any]) -> list[Tensor]:
    """Scores the sequences, on all ranks together.

    A mistake on any rank raises the same `UserError` on all, before any pass.
    """
    world, sequences, problem = session.world, list[Tokens](), ""
    try:
        sequences = _checked(given, phase.engine.spec)
    except UserError as error:
        problem = str(error)
    # `World.together` would end the job at once. This error is the hook's own, so the run saves first.
    own = fingerprint(sequences)
    has_failed, highest, negated_lowest = world.max([bool(problem), own, -own])
    if has_failed:
        raise UserError(f"trainer.score {next(filter(None, world.all_gather(problem)))}")
    if highest != -negated_lowest:
        everyone = world.all_gather(own)
        other = next(rank for rank, theirs in enumerate(everyone) if theirs != everyone[0])
        raise UserError(
            f"trainer.score needs the same sequences on all ranks, but rank {other} passed other ones than "
            "rank 0; it divides them among the ranks itself"
        )
    return score_checked(phase, session, sequences)


def score_checked(phase: Phase, session: Session, sequences: Sequence[Tokens]) -> list[Tensor]:
    """The same for sequences that are known to be valid, and equal on all ranks."""
    engine = phase.engine
    with engine.evaluating():
        return log_probabilities(engine.evaluator, sequences, session.world, session.progressed)


def fingerprint(sequences: Iterable[Tokens]) -> int:
    """A hash of the ids and of where each sequence ends. It fits a signed 64-bit integer."""
    digest = xxhash.xxh3_64()
    for ids in sequences:
        digest.update(np.append(ids.astype(np.int64), -1).tobytes())
    return digest.intdigest() >> 1


def _checked(given: Iterable[Any], spec: ModelSpec) -> list[Tokens]:
    if spec.config.arch != "decoder":
        raise UserError(
            f"needs model.arch=decoder: an {spec.config.arch} does not predict each token from the earlier "
            "ones alone"
        )
    try:
        items = iter(given)
    except TypeError:
        raise UserError(f"takes a list of sequences of token ids, not {given!r:.60}") from None
    sequences, size = [_ids(each, number) for number, each in enumerate(items)], spec.vocabulary.size
    for number, ids in enumerate(sequences):
        if len(ids) > spec.seq_len + 1:
            raise UserError(
                f"takes at most data.seq_len + 1 = {spec.seq_len + 1:,} tokens in a sequence, but sequence "
                f"{number} has {len(ids):,}"
            )
        if len(wrong := ids[(ids < 0) | (ids >= size)]):
            raise UserError(f"takes ids from 0 to {size - 1}, but sequence {number} holds {wrong[0]}")
    return sequences


def _ids(sequence: Any, number: int) -> Tokens:
    try:
        ids = np.asarray(sequence.tolist() if isinstance(sequence, Tensor) else sequence)
    except (TypeError, ValueError, RuntimeError):
        ids = None
    if ids is None or ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise UserError(
            f"takes sequences of integer token ids, such as [[5, 9, 2], [7, 1]], but sequence {number} is "
            f"{sequence!r:.60}"
        )
    return ids.astype(np.int64)
