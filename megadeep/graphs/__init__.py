"""CUDA graphs: a stage's passes, captured once and then replayed without Python."""
