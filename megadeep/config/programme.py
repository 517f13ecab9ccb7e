"""Which steps each phase of a run trains. It is arithmetic on the config and on how far the run has come."""

from typing import NamedTuple

from megadeep.config.loading import phase_configs
from megadeep.config.model import FREE_KEYS
from megadeep.config.whole import Config
from megadeep.errors import UserError


class PhasePlan(NamedTuple):
    """The steps that one phase has still to train, and its settings."""

    number: int  # 0: before the first of `phases`
    config: Config  # with this phase's settings, and only the later `phases`
    start: int  # the steps done before it
    stop: int  # and after it

    @property
    def steps(self) -> int:
        return self.stop - self.start

    @property
    def samples(self) -> int:
        return self.steps * self.config.train.global_batch

    @property
    def tokens(self) -> int:
        return self.steps * self.config.tokens_per_step


def programme(config: Config, step: int = 0, tokens_read: int = 0) -> list[PhasePlan]:
    """The present phase and those after it. Only a run that is done has a phase with no step."""
    plans: list[PhasePlan] = []
    for number, own in enumerate(phase_configs(config)):
        for key, value in _fixed(own).items():
            if value != (was := _fixed(config)[key]):
                raise UserError(
                    f"phases.{number - 1}: {key} cannot change within a run, from {was} to {value}"
                )
        stop = end = _step_at(own.train.steps, own.train.tokens, own, step, tokens_read)
        if own.phases:
            following = own.phases[0]
            stop = _step_at(following.after_step, following.after_tokens, own, step, tokens_read)
            if stop == step and not plans:
                continue
            if stop > end:
                raise UserError(
                    f"phases.{number} ({following.start}) would never begin: the run ends at step {end:,}, "
                    f"by {own.train.length}. For a short trial, use train.stop_after"
                )
        if stop == step and (plans or (number and not step)):
            limit = f"phases.{number} has {own.phases[0].start}" if own.phases else own.train.length
            raise UserError(
                f"phases.{number - 1} would train no step: it begins after step {step:,}, but {limit}"
            )
        plans.append(PhasePlan(number, own, step, stop))
        step, tokens_read = stop, tokens_read + plans[-1].tokens
    return plans


def phases_begun(config: Config, step: int, tokens_read: int) -> int:
    """How many of `config.phases` have begun once a run has come this far."""
    for number, phase in enumerate(config.phases):
        if step < (phase.after_step or 0) or tokens_read < (phase.after_tokens or 0):
            return number
    return len(config.phases)


def _fixed(config: Config) -> dict[str, object]:
    values = config.model.model_dump(exclude=FREE_KEYS | {"experts"}) | config.model.fixed_expert_keys()
    model = {f"model.{key}": value for key, value in values.items()}
    table = config.data.seq_len if config.model.positions == "learned" else None
    return model | {"optimizer.name": config.optimizer.name, "data.seq_len of learned positions": table}


def _step_at(steps: int | None, tokens: int | None, config: Config, step: int, tokens_read: int) -> int:
    """The first step from `step` on at which that many steps, or else tokens, are reached."""
    if steps is None:
        assert tokens is not None
        steps = step - (tokens_read - tokens) // config.tokens_per_step
    return max(step, steps)
