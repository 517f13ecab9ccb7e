"""`train.init_partial`: which of a model's tensors a checkpoint of another model can supply."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from megadeep.description.tensors import TensorSpec
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec
from megadeep.optim.rates import layer_ranges

_LINES_SHOWN = 12


class Match(NamedTuple):
    loaded: list[TensorSpec]  # the new model's tensors that the checkpoint has, by name and shape
    from_seed: list[TensorSpec]  # its other tensors
    unused: list[TensorSpec]  # the checkpoint's other tensors

    def describe(self) -> Iterator[str]:
        """Lines for the log. They do not grow with the depth."""
        count = len(self.loaded) + len(self.from_seed)
        yield f"train.init_partial: {len(self.loaded):,} of the model's {count:,} tensors are loaded"
        for tensors, heading in (
            (self.from_seed, "are not in the checkpoint with this shape, and start from run.seed"),
            (self.unused, "of the checkpoint's are not used"),
        ):
            if tensors:
                yield f"{len(tensors):,} {heading}:"
                yield from (f"  {line}" for line in _listed(tensors))

    def to_json(self) -> dict[str, object]:
        names = {key: [each.name for each in getattr(self, key)] for key in ("from_seed", "unused")}
        return {"loaded": len(self.loaded), **names}


def match_tensors(saved: ModelSpec, now: ModelSpec, path: object) -> Match:
    """Sorts tensors into loaded, new and unused, by name and shape. It refuses models with no match."""
    was, present = _by_name_and_shape(saved), _by_name_and_shape(now)
    loaded = [tensor for key, tensor in present.items() if key in was]
    if not loaded:
        theirs, ours = saved.token_table, now.token_table
        raise UserError(
            f"train.init_partial would load nothing: no tensor in {path} has the name and shape of one in "
            f"this model. For example, {ours.name} is {list(theirs.shape)} there, and {list(ours.shape)} here"
        )
    from_seed = [tensor for key, tensor in present.items() if key not in was]
    return Match(loaded, from_seed, [tensor for key, tensor in was.items() if key not in present])


def _by_name_and_shape(spec: ModelSpec) -> dict[tuple[str, tuple[int, ...]], TensorSpec]:
    """Indexes the tensors by name and shape. A branch's array is stored flat, so a trace gives its shape."""
    own = {f"{name}.{t.path}": t.shape for name, trace in spec.traces.branches.items() for t in trace.tensors}
    return {(each.name, own.get(each.local_name, each.shape)): each for each in spec.tensors()}


def _listed(tensors: list[TensorSpec]) -> list[str]:
    """Formats the tensors for the log, with one line for each set of layers that has the same names."""
    layers: dict[tuple[str | None, str], list[int]] = defaultdict(list)
    for tensor in tensors:
        if tensor.layer is not None:
            layers[tensor.stack, tensor.local_name].append(tensor.layer)
    names: dict[str, list[str]] = defaultdict(list)
    for (stack, name), numbers in layers.items():
        names[f"{stack} layer{'s' * (len(numbers) > 1)} {layer_ranges(numbers)}"].append(name)
    lines = [each.name for each in tensors if each.layer is None]
    lines += [f"{place}: {', '.join(found)}" for place, found in names.items()]
    return lines if len(lines) <= _LINES_SHOWN else [*lines[:_LINES_SHOWN], "… events.jsonl lists them all"]
