"""Typed settings, one section per owner. `loading` reads them from files and overrides."""
