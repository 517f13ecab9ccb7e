"""What the fork server of `tests.ranks` imports once for all ranks."""

import os
from importlib import import_module

os.environ["DS_ACCELERATOR"] = "cpu"
for name in ("megadeep.train.job", "megadeep.train.rank", "torch._dynamo", "pytest", "tests.runs"):
    import_module(name)
