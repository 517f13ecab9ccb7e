"""`megadeep inspect --rates`."""

from typing import TYPE_CHECKING, Any

from megadeep.cli.output import print_json, print_table
from megadeep.text import printable

if TYPE_CHECKING:
    from megadeep.checkpoint.reader import Checkpoint


def show(checkpoint: "Checkpoint", as_json: bool) -> None:
    from megadeep.optim.rates import tensor_rates

    manifest = checkpoint.manifest
    scaling = manifest.scaling
    rates, lr = tensor_rates(scaling), scaling.optimizer.lr
    if as_json:
        print_json(
            {
                "kind": "rates",
                "path": str(checkpoint.folder),
                "step": manifest.step,
                "lr": lr,
                "tensors": rates,
            }
        )
        return
    print(printable(f"{checkpoint.folder}, at optimizer.lr={lr:g}. The schedule scales all rates alike."))
    print_table(["tensor", "optimizer", "learning rate", "eps", "weight decay"], list(map(_row, rates)))


def _row(rate: dict[str, Any]) -> list[str]:
    figures = ("-" if rate[key] is None else f"{rate[key]:.3g}" for key in ("lr", "eps", "weight_decay"))
    return [
        printable(rate["name"]),
        printable(rate["optimizer"] or ("frozen" if rate["frozen"] else "-")),
        *figures,
    ]
