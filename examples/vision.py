"""Train a 100-layer vision Transformer on Fashion-MNIST."""

import time

import fashion_mnist
import torch
import torch.nn.functional as F
from blocks import ImageEncoder
from torch import Tensor, nn
from training import TEST_BATCH, parse_options, train

import megadeep


class Classifier(nn.Module):
    def __init__(self, layers: int, width: int, patch: int, rule: str) -> None:
        super().__init__()
        constants = megadeep.deepnorm_constants("encoder", layers, rule=rule)["encoder"]
        self.encoder = ImageEncoder(layers, width, patch, constants, rule)
        self.head = nn.Linear(width, len(fashion_mnist.NAMES))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images).mean(dim=1))

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(images), labels)


def main() -> None:
    options = parse_options(__doc__, layers=100, steps=500, batch=96)
    training_set, test_set = fashion_mnist.load(options.data)
    torch.manual_seed(options.seed)
    model = Classifier(options.layers, options.width, options.patch, options.rule)
    train(model, model.loss, training_set, options)

    with torch.no_grad():
        guesses = torch.cat([model(images).argmax(dim=1) for images in test_set.images.split(TEST_BATCH)])
    accuracy = (guesses == test_set.labels).float().mean()
    print(f"{options.rule}: test accuracy {accuracy:.2%} after {time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
