"""Continuing a prompt, or translating it, one token at a time."""

from collections.abc import Callable, Iterable, Iterator

import torch

from megadeep.checkpoint.reader import Checkpoint
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.errors import RunError, UserError
from megadeep.inference.loading import load_stage
from megadeep.inference.sampling import Sampling
from megadeep.model.cache import Cache
from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.stage import Inputs
from megadeep.model.trust import require_trust
from megadeep.runtime.compute import ComputeRequest, compute_for
from megadeep.runtime.launch import Launch
from megadeep.world import World

_CONTEXT_TOKENS = 4  # A token's text can depend on those before it.


class TextGenerator:
    """Writes a continuation or a translation of one prompt, which it checks before it loads a weight."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompt: str,
        device: str,
        warn: Callable[[str], None],
        trust_code: bool = False,
    ) -> None:
        spec = self.spec = checkpoint.manifest.spec
        require_trust(spec.config, trust_code, checkpoint.folder)
        if spec.config.arch == "encoder":
            raise UserError("an encoder fills in masked tokens and cannot generate; see `megadeep eval`")
        tokenizer = checkpoint.tokenizer()
        if tokenizer is None:
            raise UserError("the run's data came without a tokenizer; give ids to megadeep.load in Python")
        self.tokenizer, self.translates = tokenizer, bool(spec.config.encoder_layers)
        self.source, self.start = self._read(prompt, warn)
        request = ComputeRequest(device, "fp32", device_setting="--device")
        self.compute = compute_for(request, spec.config, spec.seq_len, Launch(), World(), warn)
        self.stage = load_stage(checkpoint, plan_stages(spec, 1)[0], Runtime(backend=self.compute.backend))

    def _read(self, prompt: str, warn: Callable[[str], None]) -> tuple[list[int] | None, list[int]]:
        """The encoder's input, and the decoder's first."""
        end, most = self.spec.vocabulary.end_id, self.spec.seq_len
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise UserError("the prompt is not valid UTF-8") from None
        ids = self.tokenizer.encode([prompt])[0].tolist()
        if not ids and (self.translates or end is None):
            raise UserError("the prompt is empty, and this model needs some text to start from")
        if not self.translates:
            if len(ids) > most:
                warn(f"the prompt has {len(ids):,} tokens; the model reads only the last {most:,}")
            return None, ids[-most:] or [end]
        if len(ids) >= most:
            raise UserError(
                f"the prompt has {len(ids):,} tokens, and the model translates at most {most - 1:,}"
            )
        assert end is not None
        return [*ids, end], [end]

    @torch.inference_mode()
    def tokens(self, sampling: Sampling, seed: int, count: int, cached: bool = True) -> Iterator[int]:
        """The last is the end token, if the model writes one. A full context drops its older half."""
        spec, device, window, cache = self.spec, self.compute.device, list(self.start), None
        generator = torch.Generator().manual_seed(seed)
        source = torch.tensor([self.source], device=device) if self.source else None
        textless = spec.vocabulary.without_text(self.tokenizer.record.vocab_size)
        for _ in range(min(count, spec.seq_len) if self.translates else count):
            if len(window) > spec.seq_len:
                window, cache = window[-(spec.seq_len + 1) // 2 :], None
            if cached and cache is None and not spec.config.own_classes:  # Those read whole sequences.
                cache = Cache(min(spec.seq_len, len(window) + count))
            stream = self.stage(Inputs(torch.tensor([window], device=device), source), cache=cache)
            if cache is not None:
                cache.length = len(window)
            logits = self.stage.head.logits(stream[-1:])[0]
            if not logits.isfinite().all():
                raise RunError("the model's logits are not finite")
            logits[textless] = -torch.inf
            window.append(sampling.choose(logits, generator))
            yield window[-1]
            if window[-1] == spec.vocabulary.end_id:
                return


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
