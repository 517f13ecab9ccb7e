"""Stand-in GPUs for a CPU build of torch: host memory and CPU kernels under CUDA's and NCCL's rules.

docs/gpus.md says what they show, and lists the STANDIN_* variables.
"""

import ctypes
import sys

from tests.standin import build, library
from tests.standin.library import counted

__all__ = ["activate", "counted", "is_active"]


def activate():
    """The driver appears at once, and the GPUs when torch is imported: many processes never import it."""
    if is_active():
        return
    assert "torch" not in sys.modules, "torch looks for CUDA only while it is imported"
    ctypes.CDLL(str(build.built() / build.DRIVER))
    sys.meta_path.insert(0, _Finder)


def is_active():
    return _Finder in sys.meta_path


class _Finder:
    """Finds two modules as usual, and adds the stand-in to them as they load."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("torch", "_megadeep_native"):
            return None
        others = (finder for finder in sys.meta_path if finder is not _Finder)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            load, extend = spec.loader.exec_module, _load_torch if name == "torch" else _load_extension
            spec.loader.exec_module = lambda module: extend(load, module)
        return spec


def _load_torch(load, torch):
    library.loaded()
    load(torch)
    from tests.standin import (
        attention,
        cuda,
        graphs,
        grouped_mm,
        nccl,
        operators,
        races,
        scaled_mm,
        streams,
        tools,
    )

    for part in (cuda, streams, races, graphs, operators, grouped_mm, scaled_mm, attention, nccl, tools):
        part.install()
    library.loaded().standin_register_kernels()


def _load_extension(load, extension):
    load(extension)
    from tests.standin import extension_kernels

    extension_kernels.install(extension)
