"""What the fork server of `tests.ranks` imports once for all ranks."""

import os
from importlib import import_module

os.environ["DS_ACCELERATOR"] = "cpu"
for name in ("job", "rank"):
    import_module(f"megadeep.train.{name}")
for name in ("torch._dynamo", "torch.utils.cpp_extension", "pytest", "tests.runs"):
    import_module(name)
