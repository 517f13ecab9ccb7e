"""Repairs standard streams that were closed when this process was started."""

import os
import sys


def open_closed_streams() -> None:
    """Opens each closed standard stream on the null device.

    Otherwise printing would fail, and the next file to be opened would take the stream's descriptor.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, f"__{name}__") is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            stream = open(descriptor, "w" if descriptor else "r", closefd=False)  # noqa: SIM115
            setattr(sys, f"__{name}__", stream)
            setattr(sys, name, getattr(sys, name) or stream)
