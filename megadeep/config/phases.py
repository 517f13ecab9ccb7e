"""The `phases` list: settings that change as a run goes on."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from megadeep.config.section import NonNegative, Section

# They belong to the job or to the run's origin, which a phase finds settled.
_SETTLED = {
    *("run.dir", "run.device", "run.join_seconds", "run.silence_seconds", "run.stall_seconds"),
    *("train.init_from", "train.branch_from", "checkpoint.mirror", "checkpoint.mirror_seconds"),
}


class PhaseConfig(Section):
    after_step: NonNegative | None = Field(None, description="The phase begins once this step is done.")
    after_tokens: NonNegative | None = Field(
        None, description="The phase begins once this many tokens are read. Give this or `after_step`."
    )
    set: dict[str, Any] = Field(
        min_length=1, description="Dotted keys and their new values, which hold in later phases too."
    )

    @field_validator("set")
    @classmethod
    def _dotted(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Turns a whole section, such as `optimizer: {lr: 0.1}`, into dotted keys, and checks them."""
        dotted: dict[str, Any] = {}
        for name, value in settings.items():
            whole = "." not in name and isinstance(value, dict)
            dotted |= {f"{name}.{key}": each for key, each in value.items()} if whole else {name: value}
        for key in dotted:
            if key in _SETTLED or key.partition(".")[0] == "phases":
                raise ValueError(f"a phase cannot set {key}")
            if "." not in key or not all(key.split(".")):
                raise ValueError(f"{key!r} must look like section.key")
        return dotted

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if (self.after_step is None) == (self.after_tokens is None):
            raise ValueError("give either after_step or after_tokens")
        return self

    @property
    def start(self) -> str:
        """The setting that starts this phase, such as "after_step=100", for messages."""
        by_step = self.after_tokens is None
        return f"after_step={self.after_step}" if by_step else f"after_tokens={self.after_tokens}"
