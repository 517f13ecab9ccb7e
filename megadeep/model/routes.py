"""The route by which a pass's self-attention reaches the tokens of the other context ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.description.context import SplitAttention
from megadeep.model.documents import document_bounds
from megadeep.model.patterns import seen_by_encoder
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec
from megadeep.ops.attention import Pattern, takes_offsets
from megadeep.parallel.context.balance import Form, Sight, keys_route
from megadeep.parallel.context.heads import HeadsRoute
from megadeep.parallel.context.keys import KeysRoute

Route = HeadsRoute | KeysRoute


@dataclass(frozen=True)
class Routes:
    """Makes those of one micro-batch. All context ranks have its tokens, so their routes fit together."""

    tokens: Tensor
    spec: ModelSpec
    runtime: Runtime

    def of(self, window: int | None, whole_pattern: Callable[[int | None], Pattern]) -> Route:
        config, group, count = self.spec.config, self.runtime.context_group, self.tokens.numel()
        heads = self.runtime.heads(config)
        split = SplitAttention(group.size, group.rows(count), self.spec.seq_len, *heads[:2], window)
        if split.transport == "heads":
            return HeadsRoute(group, split, whole_pattern(window), count)
        if not config.attend_across_documents or self._hides_padding:
            return self._keys_route(split)
        if (key := (self.tokens.shape, window)) not in group.routes:
            group.routes[key] = self._keys_route(split)
        return group.routes[key]

    def _keys_route(self, split: SplitAttention) -> KeysRoute:
        config, backend, dtype = self.spec.config, self.runtime.backend, self.runtime.dtype
        rows, count = split.ranks * split.rows, self.tokens.numel()
        if config.attend_across_documents:
            bounds = torch.arange(0, count + 1, self.tokens.shape[1])
        else:
            bounds = document_bounds(self._on_host, self.spec)
        bounds = F.pad(bounds, (0, int(rows > count)), value=rows)
        sight = Sight(
            bounds, config.arch == "decoder", split.window, None, not config.attend_across_documents
        )
        form = Form("mask", dtype, backend.device)
        if self._hides_padding:
            seen = seen_by_encoder(self._on_host, self.spec).flatten()
            sight = sight._replace(seen=F.pad(seen, (0, rows - count), value=True))
        elif takes_offsets(backend.device, dtype, config.head_width):
            form = form._replace(field="offsets")
        elif backend.takes_spans:
            form = form._replace(field="spans")
        return keys_route(self.runtime.context_group, split, sight, form)

    @cached_property
    def _hides_padding(self) -> bool:
        if self.spec.config.arch == "decoder" or self.spec.vocabulary.pad_id is None:
            return False
        return not seen_by_encoder(self._on_host, self.spec).all()

    @cached_property
    def _on_host(self) -> Tensor:
        """On a GPU this waits, once in a stage's pass. NCCL takes a transfer's sizes from the host."""
        return self.tokens.cpu()
