"""Corpora and batches: from users' files to sample number k."""

from megadeep.data.batch import IGNORE, Batch
from megadeep.data.build import Data, open_data
from megadeep.data.prefetch import Prefetcher
from megadeep.data.tokenizer.core import TokenizerRecord

__all__ = ["IGNORE", "Batch", "Data", "Prefetcher", "TokenizerRecord", "open_data"]
