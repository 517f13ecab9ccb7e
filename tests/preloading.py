"""The slow imports, which a fork server of `tests.ranks` does once for all its ranks."""

import os
import pkgutil
from importlib import import_module


def import_all(device):
    os.environ["DS_ACCELERATOR"] = device  # DeepSpeed settles on it as it is imported.
    for module in pkgutil.iter_modules(import_module("megadeep.train").__path__, "megadeep.train."):
        import_module(module.name)
    for name in (
        "megadeep.engine.engine",
        "deepspeed.module_inject.auto_ep_config",  # DeepSpeed imports these three as it builds an engine.
        "deepspeed.module_inject.auto_ep_layer",
        "deepspeed.runtime.quantization.config",
        "pydoc_data.topics",  # the built-in corpus
        "torch._dynamo",
        "torch.utils.cpp_extension",
        "pytest",
        "tests.runs",
    ):
        import_module(name)
