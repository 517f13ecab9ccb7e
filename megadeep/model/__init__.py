"""Transformer blocks, and the stage of them that one rank builds."""
