"""Standard streams that whoever started this process has closed."""

import os
import sys


def open_closed_streams() -> None:
    """Points them at the null device. Else printing fails, and the next file opened takes their place."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, f"__{name}__") is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            stream = open(descriptor, "w" if descriptor else "r", closefd=False)  # noqa: SIM115
            setattr(sys, f"__{name}__", stream)
            setattr(sys, name, getattr(sys, name) or stream)
