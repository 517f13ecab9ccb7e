"""Trying a user's classes before a run: nothing may depend on the layout, or be left untrained in silence."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from megadeep.config.model import ModelConfig
from megadeep.config.own_code import reporting
from megadeep.description.traced import Trace, Traces
from megadeep.model.own.checks import Checks, is_close
from megadeep.model.own.classes import OwnClass, scale_by_beta
from megadeep.model.own.losses import Terms, check_terms, with_terms
from megadeep.model.own.rule_trial import try_rule
from megadeep.model.own.tracing import Tracer
from megadeep.model.spec import ModelSpec, VocabularySpec


class Tried(NamedTuple):
    traces: Traces
    warnings: list[str]


@torch.inference_mode(False)
@torch.enable_grad()
def try_own_classes(config: ModelConfig, length: int, device: torch.device, context_ranks: int = 1) -> Tried:
    """Runs each class on random input, with sequences of this length. It raises if one cannot be trained."""
    rule, warnings = try_rule(OwnClass("residual", config), device) if config.has_own_rule else (None, [])
    spec, branches = ModelSpec(config, VocabularySpec(1), length, traces=Traces(rule=rule)), {}
    for sublayer, key in config.own_branches.items():
        trial = _BranchTrial(OwnClass(key, config), length, device)
        with reporting(f"{trial.own} failed in its trial, on input of shape {list(trial.x.shape)}"):
            branches[sublayer] = trial.run(spec)
            if context_ranks > 1:
                trial.check_token_by_token(f"parallel.context={context_ranks}")
        warnings += trial.warnings
    return Tried(Traces(branches, rule), warnings)


class _BranchTrial(Checks):
    """An attention or a feed-forward, on two random sequences."""

    def __init__(self, own: OwnClass, length: int, device: torch.device) -> None:
        super().__init__(own, device)
        self.x, self.causal = self.noise((2, length, own.config.hidden)), own.config.arch != "encoder"
        self.x[0] *= 2  # so that a statistic of both sequences differs from one of the second
        self.options = {"attn_mask": None, "is_causal": self.causal} if own.takes_mask(self.module) else {}

    def run(self, spec: ModelSpec) -> Trace:
        own, config = self.own, self.own.config
        if own.key == "attention_class" and not self.options:
            if not config.attend_across_documents:
                self.refuse("must take attn_mask and is_causal, as model.attend_across_documents is false")
            if config.window:
                self.refuse("must take attn_mask and is_causal, as model.window is set")
            if config.arch != "decoder":
                self.warn(
                    "takes no attn_mask and is_causal, so it sees padding, and cannot tell the stacks apart"
                )
        self.perturb(0.02)
        tracer = Tracer(self.module, self.x, self.x.shape[1])
        out, terms = self.checked_pass(lambda x: self.module(x, **self.options), self.x, tracer)
        check_terms(terms, len(self.x), own)
        self.warn_of_unreached(self.unreached(out, *(values for _, values in terms)))
        trace = tracer.feed_forward_trace(out) if own.key == "ffn_class" else tracer.trace()
        self._check_independence(out.detach(), _by_name(terms))
        site = min(map(spec.site, config.stacks), key=lambda site: site.beta)
        has_weights = any(tensor.kind in ("matrix", "array") for tensor in trace.tensors)
        if has_weights and (obstacle := scale_by_beta(self.module, trace, site)):
            self.warn(f"keeps its initial weights, without β: {obstacle}")
        return replace(trace, losses=tuple(_by_name(terms)))

    @torch.no_grad()
    def check_token_by_token(self, setting: str) -> None:
        """A context rank has a run of the micro-batch's tokens, which may begin and end anywhere."""
        (out, losses), rows = self._call(self.x), self.x.flatten(0, 1)
        if losses:
            self.refuse(f"adds a loss for each sequence, but under {setting} a rank sees no whole sequence")
        order = torch.randperm(len(rows), generator=self.generator).to(self.device)
        with reporting(f"{self.own} must take any number of tokens, as {setting} splits the sequences"):
            parts = [self._call(rows[part][None])[0][0] for part in order.tensor_split(min(3, len(rows)))]
        if not is_close(torch.cat(parts), out.flatten(0, 1)[order]):
            self.refuse(f"mixes tokens or reads their places, but {setting} gives it a part of each sequence")

    @torch.no_grad()
    def _check_independence(self, out: Tensor, losses: dict[str, Tensor]) -> None:
        self.check_repeat(lambda x: self._call(x)[0], self.x, out)
        alone, own_losses = self._call(self.x[1:])
        if not is_close(alone, out[1:]):
            self.refuse("mixes the sequences of a batch, so its result would depend on the layout")
        for name, values in losses.items():
            if name not in own_losses or not is_close(own_losses[name], values[1:]):
                self.refuse(
                    f"mixes the sequences of a batch in its loss {name!r}, which would depend on the layout"
                )
        half = self.x.shape[1] // 2
        other_ending = torch.cat([self.x[:, :half], self.noise(self.x[:, half:].shape)], dim=1)
        if self.causal and not is_close(self._call(other_ending)[0][:, :half], out[:, :half]):
            self.warn("lets a token see later ones, so a decoder can read the tokens that it should predict")

    def _call(self, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        out, terms = with_terms(lambda: self.module(x.clone(), **self.options))
        check_terms(terms, len(x), self.own)
        return out, _by_name(terms)


def _by_name(terms: Terms) -> dict[str, Tensor]:
    sums: dict[str, Tensor] = {}
    for name, values in terms:
        sums[name] = values.detach().float() + sums.get(name, 0)
    return sums
