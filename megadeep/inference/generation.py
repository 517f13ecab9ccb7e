"""Continuing prompts, or translating them, one token at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from megadeep.checkpoint.reader import Checkpoint
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.errors import RunError, UserError, blaming
from megadeep.inference.loading import load_stage
from megadeep.inference.prompts import Prompt, Start, start_of
from megadeep.inference.sampling import Sampling
from megadeep.model.cache import Cache
from megadeep.model.cuts import plan_stages
from megadeep.model.own.trust import require_trust
from megadeep.model.runtime import Runtime
from megadeep.model.stage import Inputs
from megadeep.runtime.compute import ComputeRequest, compute_for
from megadeep.runtime.launch import Launch
from megadeep.world import World

_CONTEXT_TOKENS = 4  # A token's text can depend on those before it.


class TextGenerator:
    """Writes continuations or translations of prompts, which it checks before it loads a weight."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompts: Sequence[Prompt],
        request: ComputeRequest,
        warn: Callable[[str], None],
        trust_code: bool = False,
    ) -> None:
        spec = self.spec = checkpoint.manifest.spec
        require_trust(spec.config.own_classes, trust_code, checkpoint.folder)
        if spec.config.arch == "encoder":
            raise UserError("an encoder fills in masked tokens and cannot generate; see `megadeep eval`")
        tokenizer = checkpoint.tokenizer()
        if tokenizer is None:
            raise UserError("the run's data came without a tokenizer; give ids to megadeep.load in Python")
        self.tokenizer, self.translates, self.starts = tokenizer, bool(spec.config.encoder_layers), []
        for number, prompt in enumerate(prompts, 1):
            with blaming(f"prompt {number}") if len(prompts) > 1 else nullcontext():
                self.starts.append(start_of(prompt, tokenizer, spec, warn))
        self.end_ids = set(checkpoint.manifest.stop_ids(tokenizer))
        request = request._replace(attention="no-cudnn")  # It plans anew for each length of the keys.
        self.compute = compute_for(request, spec.config, spec.seq_len, Launch(), World(), warn)
        runtime = Runtime(dtype=self.compute.dtype, backend=self.compute.backend)
        self.stage = load_stage(checkpoint, plan_stages(spec, 1)[0], runtime)

    @torch.inference_mode()
    def tokens(
        self, starts: Sequence[Start], sampling: Sampling, seed: int, count: int, cached: bool = True
    ) -> Iterator[tuple[int, int]]:
        """Each new token, with the number of its start, which gets those that it would get alone.

        A start's last one is an end token, if the model writes one. A full context drops its older half.
        """
        spec, windows, cache = self.spec, [list(start.ids) for start in starts], None
        generators = {number: torch.Generator().manual_seed(seed) for number in range(len(starts))}
        sources = [start.source for start in starts if start.source]
        source = self._padded(sources, spec.vocabulary.pad_id) if sources else None
        textless = spec.vocabulary.without_text(self.tokenizer.record.vocab_size)
        for left in range(min(count, spec.context) if self.translates else count, 0, -1):
            if max(map(len, windows)) > spec.context:
                half = (spec.context + 1) // 2
                windows, cache = [ids[-half:] if len(ids) > spec.context else ids for ids in windows], None
            if cached and cache is None and self._can_cache():
                cache = self._new_cache(windows, left)
            logits = self._next_logits(windows, source, cache)
            logits[:, textless] = -torch.inf
            for number, ids in enumerate(windows):
                ids.append(sampling.choose(logits[number], generators[number]) if number in generators else 0)
                if number in generators:
                    yield number, ids[-1]
                    if ids[-1] in self.end_ids:
                        del generators[number]
            if not generators:
                return

    def _can_cache(self) -> bool:
        """Whether the key-value cache can be used.

        A user's branch reads whole sequences, and the cache keeps only one call of each attention.
        """
        rule = self.spec.traces.rule
        calls = {trace.branch_calls for _, trace in rule.traces} if rule else {1}
        return not self.spec.config.own_branches and calls == {1}

    def _new_cache(self, windows: list[list[int]], tokens_left: int) -> Cache:
        longest = max(map(len, windows))
        padding = [[longest - len(ids)] for ids in windows]
        uneven = torch.tensor(padding, device=self.compute.device) if any(map(any, padding)) else None
        return Cache(min(self.spec.context, longest + tokens_left), len(windows), uneven)

    def _next_logits(self, windows: list[list[int]], source: Tensor | None, cache: Cache | None) -> Tensor:
        """[sequences, vocabulary], on the CPU. Without a cache, padding comes last and needs no mask."""
        tokens = self._padded(windows, 0, on_the_left=cache is not None)
        stream = self.stage(Inputs(tokens, source), cache=cache).unflatten(0, (len(windows), -1))
        if cache is None:
            last = torch.stack([rows[len(ids) - 1] for rows, ids in zip(stream, windows, strict=True)])
        else:
            last, cache.length = stream[:, -1].contiguous(), tokens.shape[1]
        if not (logits := self.stage.head.logits(last).cpu()).isfinite().all():
            raise RunError("the model's logits are not finite")
        return logits

    def _padded(self, rows: list[list[int]], filler: int | None, on_the_left: bool = False) -> Tensor:
        longest = max(map(len, rows))
        fills = ([filler] * (longest - len(ids)) for ids in rows)
        padded = [
            [*fill, *ids] if on_the_left else [*ids, *fill] for ids, fill in zip(rows, fills, strict=True)
        ]
        return torch.tensor(padded, device=self.compute.device)


def pieces_of_text(tokenizer: Tokenizer, before: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text as it comes. Part of a character is held back until it is whole."""
    ids, pending = _context(tokenizer, before), ""
    shown = len(tokenizer.decode(ids))
    for token in tokens:
        ids = [*ids, token]
        pending = tokenizer.decode(ids)[shown:]
        if not pending.endswith("\ufffd"):
            yield pending
            ids, pending = _context(tokenizer, ids), ""
            shown = len(tokenizer.decode(ids))
    yield pending


def _context(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """The last few, from the start of a character: some decoders garble all that follows half of one."""
    tails = (ids[-count:] for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS))
    return next((tail for tail in tails if not tokenizer.decode(tail).startswith("\ufffd")), ids[-1:])
