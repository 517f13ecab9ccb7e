"""Python imports this as it starts, if its folder is on PYTHONPATH. So launched ranks get the stand-in."""

import sys
from importlib import import_module
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))
import_module("tests.standin").activate()
