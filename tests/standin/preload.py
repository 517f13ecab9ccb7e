"""What the fork server of stand-in ranks imports once for all of them."""

from importlib import import_module

from tests import standin

standin.activate()
import_module("tests.preloading").import_all("cuda")
