"""The steps of a mixture of experts: routing, moving rows to the experts and back, and grouped GEMMs."""
