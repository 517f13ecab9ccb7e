"""summary.json and summary.md. Parts that ran on their own add to those of the same set-up."""

import json
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.part import Options
from benchmarks.gpu_check.sizes import SMALL

STANDIN_LABEL = "STAND-IN, NOT A GPU: these parts ran on a CPU, and their figures say nothing about a GPU."


class Summary:
    def __init__(self, out: Path, options: Options) -> None:
        self._out, self._host = out, options.host
        self._setup = options.host._asdict() | {"text": options.text, "shrunk": options.sizes is SMALL}
        self._setup["stand_in"] = options.host.is_standin
        path = out / "summary.json"
        earlier = json.loads(path.read_text()) if path.exists() else {}
        self._parts: dict[str, dict[str, Any]] = (
            earlier["parts"] if earlier.get("setup") == self._setup else {}
        )

    def heading(self) -> str:
        host = self._host
        lines = [
            f"{host.gpus} × {host.gpu}, torch {host.torch}, CUDA {host.cuda}; text: {self._setup['text']}"
        ]
        lines += ["Shrunk sizes, for a rehearsal."] if self._setup["shrunk"] else []
        return "\n\n".join([STANDIN_LABEL, *lines] if host.is_standin else lines)

    def add(self, name: str, status: str, reason: str, seconds: float, figures: dict[str, Any]) -> str:
        """Writes both files now, so that they outlive a check that is cut off. Returns the part's text."""
        self._parts[name] = {"status": status, "reason": reason, "seconds": seconds, "figures": figures}
        whole = json.dumps({"setup": self._setup, "parts": self._parts}, indent=2)
        (self._out / "summary.json").write_text(whole + "\n")
        sections = ["# GPU check", self.heading(), *map(self._section, self._parts)]
        (self._out / "summary.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        return self._section(name)

    def _section(self, name: str) -> str:
        part, place = self._parts[name], " on the stand-in" if self._host.is_standin else ""
        lines = [f"## {name}: {part['status']}{place}, {part['seconds']:.0f} s", part["reason"]]
        lines += [f"- {label}: {_shown(value)}" for label, value in part["figures"].items()]
        return "\n".join(filter(None, lines))


def _shown(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)
