"""Prints the loss on a text's last tenth of a table of byte pairs, which is counted on the rest.

python benchmarks/depth/bigram.py input.txt
"""

import sys

import numpy as np

if __name__ == "__main__":
    ids = np.unique(np.fromfile(sys.argv[1], np.uint8), return_inverse=True)[1]
    train, valid = np.split(ids, [round(len(ids) * 0.9)])
    counts = np.ones((ids.max() + 1,) * 2)
    np.add.at(counts, (train[:-1], train[1:]), 1)
    print(f"{-np.log(counts / counts.sum(axis=1, keepdims=True))[valid[:-1], valid[1:]].mean():.3f}")
