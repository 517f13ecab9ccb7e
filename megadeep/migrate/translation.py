"""The settings that a migration has found, and an account of everything else."""

from dataclasses import dataclass, field
from typing import Any

FP16_NOTE = "the run uses bf16, which rounds more coarsely than fp16, and needs no loss scale"


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    remarks: list[str] = field(default_factory=list)
    idle: dict[str, list[str]] = field(default_factory=dict)  # the flags that have no effect, by the reason
    differences: list[str] = field(default_factory=list)  # each is a refusal, unless the user accepts them

    def remark(self, name: str, text: str) -> None:
        self.remarks.append(f"{name}: {text}")

    def ignore(self, name: str, reason: str) -> None:
        self.idle.setdefault(reason, []).append(name)

    def refuse(self, name: str, reason: str) -> None:
        if (line := f"{name}: {reason}") not in self.differences:
            self.differences.append(line)

    def nested(self) -> dict[str, Any]:
        """The settings as a config file holds them."""
        sections: dict[str, Any] = {}
        for key, value in self.settings.items():
            *parents, last = key.split(".")
            place = sections
            for parent in parents:
                place = place.setdefault(parent, {})
            place[last] = value
        return sections

    def refusal(self) -> str:
        advice = "Change the source, or add --accept-differences to go on with what megadeep does."
        return "\n".join([*_listed("the maths could differ:", self.differences), advice])

    def report(self) -> list[str]:
        idle = [f"{', '.join(dict.fromkeys(names))}: {reason}" for reason, names in self.idle.items()]
        return [
            *_listed("No effect here:", idle),
            *_listed("Note:", self.remarks),
            *_listed("Accepted differences:", self.differences),
        ]


def _listed(heading: str, lines: list[str]) -> list[str]:
    return [heading, *(f"  {line}" for line in dict.fromkeys(lines))] if lines else []
