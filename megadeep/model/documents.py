"""Where the documents of packed sequences lie, for `model.attend_across_documents=false`.

Variable-length attention takes offsets, and its time and scratch memory grow with their number, used or not.
So the host counts the documents, and rounds up to one of a few sizes: the device never has to be asked, and
compiled layers and CUDA graphs see few shapes. The kernel launches blocks for that number times the longest
document's length, so for a long sequence each pass asks the device after all, and gives it the exact figures.

A chat may hold the end token, so in a row of fine-tuning examples each one's first id is marked, as ~id.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.model.spec import ModelSpec
from megadeep.ops.compat import MOST_SEQUENCES
from megadeep.rules import StackName

_FEWEST_SLOTS, _GROWTH = 16, 4
EXACT_OFFSETS_FROM = 16_384  # tokens in a sequence


def document_numbers(tokens: Tensor, spec: ModelSpec) -> Tensor:
    """[batch, length]: each token's document, counted from 1 through the whole batch."""
    return document_starts(tokens, spec).flatten().cumsum(dim=0).view(tokens.shape)


def token_ids(tokens: Tensor, spec: ModelSpec) -> Tensor:
    """Returns the plain token ids, without the marks on each example's first token."""
    return tokens.maximum(~tokens) if spec.packs_examples else tokens


def example_positions(tokens: Tensor) -> Tensor:
    """[batch, length]: each token's position in its example, or in its row if that is text."""
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return places - (places * (tokens < 0)).cummax(dim=1).values


def document_starts(tokens: Tensor, spec: ModelSpec) -> Tensor:
    """[batch, length]: true for each document's first token, and for each row's."""
    assert spec.vocabulary.end_id is not None
    ends = tokens == spec.vocabulary.end_id
    # In a decoder the end token opens the next document, as its output predicts that one's first token.
    starts = ends if spec.config.arch == "decoder" else ends.roll(1, dims=1)
    if spec.packs_examples:
        marks = tokens < 0
        starts = marks if spec.joins_text else marks.where(marks[:, :1], starts)
    starts[:, 0].fill_(True)
    return starts


def document_slots(micro_batches: Iterable[Tensor], spec: ModelSpec) -> int:
    """Room for any one micro-batch's documents. It is 0 if there is padding to hide, which takes a mask."""
    slots, pad_id = _FEWEST_SLOTS, spec.vocabulary.pad_id
    for tokens in micro_batches:
        if spec.config.arch == "encoder" and pad_id is not None and bool((tokens == pad_id).any()):
            return 0
        count = int(document_numbers(tokens, spec)[-1, -1])
        while slots < count:
            slots *= _GROWTH
        slots = min(slots, max(count, MOST_SEQUENCES))
    return slots


def document_bounds(tokens: Tensor, spec: ModelSpec) -> Tensor:
    """[documents + 1]: each document's first row, and then the number of rows."""
    return F.pad(document_starts(tokens, spec).flatten().nonzero()[:, 0], (0, 1), value=tokens.numel())


def document_offsets(tokens: Tensor, slots: int, spec: ModelSpec) -> Tensor:
    """[slots + 1], int32: each document's first row, and then the number of rows again and again."""
    wanted = torch.arange(1, slots + 2, device=tokens.device)
    return torch.searchsorted(document_numbers(tokens, spec).flatten(), wanted, out_int32=True)


def labelled_lengths(targets: Tensor) -> Tensor:
    """[batch]: the tokens of each row up to the last one that has a target."""
    return ((targets >= 0) * torch.arange(1, targets.shape[1] + 1, device=targets.device)).amax(dim=1)


def unpadded(stack: StackName, tokens: Tensor, lengths: Tensor, spec: ModelSpec) -> Tensor:
    """[batch, length]: false for padding. A decoder's may be any id, and follows the `labelled_lengths`."""
    if stack == "decoder":
        return torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
    pad_id = spec.vocabulary.pad_id
    return torch.ones_like(tokens, dtype=torch.bool) if pad_id is None else tokens != pad_id
