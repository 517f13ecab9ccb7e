"""Typed settings, one section per owner. `loading.load_config` reads them."""
