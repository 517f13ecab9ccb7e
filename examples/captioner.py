"""Train an encoder-decoder that reads a Fashion-MNIST image's patches and writes its label's name."""

import time

import fashion_mnist
import torch
import torch.nn.functional as F
from blocks import ImageEncoder, Stack
from fashion_mnist import NAMES
from torch import Tensor, nn
from training import TEST_BATCH, parse_options, train

import megadeep

ALPHABET = ["\n", *sorted(set("".join(NAMES)))]
BOUNDARY = 0  # The newline starts a caption, ends it and pads it.
LENGTH = max(map(len, NAMES)) + 1
CAPTIONS = torch.tensor([[ALPHABET.index(letter) for letter in name.ljust(LENGTH, "\n")] for name in NAMES])


class Captioner(nn.Module):
    def __init__(self, layers: int, width: int, patch: int, rule: str) -> None:
        super().__init__()
        constants = megadeep.deepnorm_constants("encoder-decoder", layers, encoder_layers=layers, rule=rule)
        self.encoder = ImageEncoder(layers, width, patch, constants["encoder"], rule)
        self.embed = nn.Embedding(len(ALPHABET), width)
        self.decoder = Stack(layers, width, LENGTH, constants["decoder"], rule, cross=True)
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, memory: Tensor, written: Tensor) -> Tensor:
        """The logits of each written letter and of the next one, each from the letters before it."""
        letters = F.pad(written, (1, 0), value=BOUNDARY)
        causal = nn.Transformer.generate_square_subsequent_mask(letters.shape[1])
        return self.head(self.decoder(self.embed(letters), memory, causal))

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        captions = CAPTIONS[labels]
        logits = self(self.encoder(images), captions[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), captions.flatten())

    @torch.no_grad()
    def write(self, images: Tensor) -> list[str]:
        memory = self.encoder(images)
        written = torch.empty(len(images), 0, dtype=torch.long)
        for _ in range(LENGTH):
            likeliest = self(memory, written)[:, -1:].argmax(dim=-1)
            written = torch.cat([written, likeliest], dim=1)
        return ["".join(ALPHABET[letter] for letter in row).partition("\n")[0] for row in written.tolist()]


def main() -> None:
    options = parse_options(__doc__, layers=12, steps=700, batch=64)
    training_set, test_set = fashion_mnist.load(options.data)
    torch.manual_seed(options.seed)
    model = Captioner(options.layers, options.width, options.patch, options.rule)
    train(model, model.loss, training_set, options)

    captions = [caption for images in test_set.images.split(TEST_BATCH) for caption in model.write(images)]
    pairs = list(zip(captions, (NAMES[label] for label in test_set.labels.tolist()), strict=True))
    for caption, name in pairs[:5]:
        print(f"wrote {caption!r} for {name!r}")
    accuracy = sum(caption == name for caption, name in pairs) / len(pairs)
    print(f"{options.rule}: test accuracy {accuracy:.2%} after {time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
