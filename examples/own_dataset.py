"""Train on a dataset object of your own: here, runs of digits that count up in steps.

python examples/own_dataset.py [key=value ...]
"""

import sys

import megadeep


class Counting:
    """Anything with len() will do, if each item is data.seq_len + 1 token ids and never changes."""

    def __init__(self, seq_len: int) -> None:
        self.seq_len = seq_len

    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> list[int]:
        first, step = divmod(index, 10)
        text = " ".join(str(first + n * (step + 1)) for n in range(self.seq_len + 1))
        return list(text.encode()[: self.seq_len + 1])


if __name__ == "__main__":
    config = megadeep.load_config("tiny", ["run.dir=runs/own-dataset", "train.steps=100", *sys.argv[1:]])
    result = megadeep.Trainer(config, dataset=Counting(config.data.seq_len)).fit()
    print(f"step {result.step}: loss {result.metrics['loss']:.3f}")
