"""Each tensor's optimizer, learning rate, eps and weight decay, for the log and for `inspect --rates`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from megadeep.description.tensors import TensorSpec
from megadeep.optim.scaling import Scaling
from megadeep.text import table_lines

_PLURALS = {"matrix": "matrices", "array": "arrays", "gain": "gains", "bias": "biases", "vector": "vectors"}
_RANGES_SHOWN = 3


def tensor_rates(scaling: Scaling) -> list[dict[str, Any]]:
    """A record for each tensor, at the schedule's peak. What does not apply to a tensor is None."""
    records = []
    for tensor in scaling.spec.tensors():
        name, own = scaling.optimizer_of(tensor), scaling.hyperparameters(tensor)
        record = {"name": tensor.name, "frozen": tensor.is_frozen, "optimizer": name}
        if name is None:
            records.append(record | dict.fromkeys(("lr", "eps", "weight_decay")))
        else:
            lr, eps = scaling.optimizer.lr * own.lr_multiplier, own.eps
            takes_eps = scaling.traits_of(name).takes_eps
            records.append(
                record | {"lr": lr, "eps": eps if takes_eps else None, "weight_decay": own.weight_decay}
            )
    return records


def role_table(scaling: Scaling) -> list[str]:
    """The lines of a table with a role on each row. A role whose tensors differ in rate gets several."""
    roles: dict[str, dict[tuple[str, str], list[TensorSpec]]] = defaultdict(lambda: defaultdict(list))
    is_pair = len(scaling.spec.config.stacks) > 1
    for tensor in (each for each in scaling.spec.tensors() if each.trains or each.is_frozen):
        role = ".".join(filter(None, (tensor.stack if is_pair else None, tensor.group)))
        lr = scaling.optimizer.lr * scaling.hyperparameters(tensor).lr_multiplier
        name = scaling.optimizer_of(tensor)
        roles[role][("frozen", "") if name is None else (f"{lr:.2e}", name)].append(tensor)
    rows = [("role", "learning rate", "optimizer")]
    for role, by_rate in roles.items():
        everything = [tensor for tensors in by_rate.values() for tensor in tensors]
        rows += [(role + _which(tensors, everything), *rate) for rate, tensors in by_rate.items()]
    return table_lines(rows)


def layer_ranges(layers: Iterable[int]) -> str:
    """Formats layer numbers as ranges, such as "0-3, 7". A long list is cut short."""
    ranges: list[list[int]] = []
    for layer in sorted(set(layers)):
        if ranges and ranges[-1][1] == layer - 1:
            ranges[-1][1] = layer
        else:
            ranges.append([layer, layer])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
    return ", ".join(texts if len(texts) <= _RANGES_SHOWN + 1 else [*texts[:_RANGES_SHOWN], "…", texts[-1]])


def _which(some: list[TensorSpec], everything: list[TensorSpec]) -> str:
    """What tells some of a role's tensors from the others."""
    kinds, all_kinds = (dict.fromkeys(each.kind for each in side) for side in (some, everything))
    layers, all_layers = ({each.layer or 0 for each in side} for side in (some, everything))
    text = "" if len(kinds) == len(all_kinds) else " " + " and ".join(_PLURALS[kind] for kind in kinds)
    return text + (
        "" if layers == all_layers else f" in layer{'s' * (len(layers) > 1)} {layer_ranges(layers)}"
    )
