"""Reads users' files, tokenises them, and serves a run's samples by their numbers."""

from megadeep.data.batch import IGNORE, Batch
from megadeep.data.build import Data, open_data
from megadeep.data.prefetch import Prefetcher
from megadeep.data.tokenizer.core import TokenizerRecord

__all__ = ["IGNORE", "Batch", "Data", "Prefetcher", "TokenizerRecord", "open_data"]
