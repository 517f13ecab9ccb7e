"""Reading any span of any tensor. Only the blocks that hold it are read, and each is checked first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import torch
from torch import Tensor

from megadeep.checkpoint.files import FLOAT_BYTES, checksum
from megadeep.checkpoint.manifest import (
    MANIFEST,
    TOKENIZER,
    DamagedCheckpoint,
    TensorRecord,
    read_manifest,
    reading,
)
from megadeep.checkpoint.url import Location
from megadeep.data.tokenizer.core import Tokenizer, TokenizerRecord
from megadeep.data.tokenizer.loading import restore_tokenizer
from megadeep.errors import UserError
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import Shard, shaped


class Checkpoint:
    """Reads one checkpoint folder."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.bytes_read = 0
        self._block = bytearray(self.manifest.block_bytes)
        self._block_held: tuple[str, int] | None = None

    def fill(self, optimizer_shards: list[OptimizerShard], weights_only: bool = False) -> None:
        """Loads the weights and their state. A tensor that was frozen has none stored, and gets zeros.

        Before the first update the state is all zeros, whichever optimizer it is stored for.
        """
        weights_only = weights_only or self.manifest.updates == 0
        wanted = []
        for held in optimizer_shards:
            for kind in ["weight"] if weights_only else held.state:
                for shard, out in held.views(kind):
                    if kind != "weight" and self._is_stateless(shard.name):
                        out.zero_()
                    else:
                        wanted.append((shard, kind, out))
        self.read(request for request in wanted if not self._is_resized_table(request[0]))
        for shard, kind, out in (request for request in wanted if self._is_resized_table(request[0])):
            # Copies of the learned rows keep what neighbouring positions have in common.
            flat = self.whole_tensor(shard.name, kind).flatten()
            out.copy_(flat[torch.arange(shard.span.start, shard.span.stop) % len(flat)])

    def read_weights_of_another_model(self, weights: Iterable[tuple[Shard, Tensor]]) -> None:
        """Reads weights like `read`, but transposes a matrix that is stored in the other memory order."""
        alike = []
        for shard, out in weights:
            if (self.manifest.tensors[shard.name].order == "columns") == shard.column_major:
                alike.append((shard, "weight", out))
            else:
                whole = self.whole_tensor(shard.name)
                flat = (whole.t() if shard.column_major else whole).flatten()
                out.copy_(flat[shard.span.start : shard.span.stop])
        self.read(alike)

    def _is_stateless(self, name: str) -> bool:
        return name in self.manifest.tensors and self.manifest.tensors[name].optimizer is None

    def _is_resized_table(self, shard: Shard) -> bool:
        return shard.tensor.role == "positions" and shard.shape[0] != self.manifest.spec.context

    def read(self, requests: Iterable[tuple[Shard, str, Tensor]]) -> None:
        """Fill each flat fp32 tensor, on any device, with a shard's weight or optimizer state."""
        by_file: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
        for shard, kind, out in requests:
            assert out.dtype == torch.float32, "the bytes are copied as they are"
            for name, offset, part in self._places(shard, kind, out):
                by_file[name].append((offset, part))
        block, block_bytes = torch.frombuffer(self._block, dtype=torch.uint8), len(self._block)
        for name, places in by_file.items():
            with self._open(name) as file:
                # In the file's order, so that a block is read once.
                for offset, part in sorted(places, key=lambda place: place[0]):
                    raw, done = part.view(torch.uint8), 0
                    while done < raw.numel():
                        number, within = divmod(offset + done, block_bytes)
                        self._hold_block(file, name, number)
                        count = min(raw.numel() - done, block_bytes - within)
                        raw[done : done + count] = block[within : within + count]
                        done += count

    def whole_tensor(self, name: str, kind: str = "weight") -> Tensor:
        shard = Shard.of(self.manifest.tensors[name].described(name))
        flat = torch.empty(len(shard.span), dtype=torch.float32, device="cpu")
        self.read([(shard, kind, flat)])
        return shaped(flat, shard.shape, shard.column_major).contiguous()

    def tokenizer_definition(self) -> bytes | None:
        return b"".join(map(bytes, self._blocks(TOKENIZER))) if TOKENIZER in self.manifest.files else None

    def tokenizer(self) -> Tokenizer | None:
        """Returns the run's tokenizer, or None if its data came without one."""
        definition = self.tokenizer_definition()
        text = None if definition is None else definition.decode()
        return restore_tokenizer(TokenizerRecord(**self.manifest.tokenizer, definition=text))

    def check_sizes(self) -> None:
        for name in self.manifest.files:
            with self._open(name):
                pass

    def verify(self) -> None:
        """Read every byte."""
        self._block_held = None
        for name in self.manifest.files:
            for _ in self._blocks(name):
                pass

    def check_own_layers(self, shards: Iterable[Shard]) -> None:
        """Refuses a user's class that gained, lost or reshaped a parameter. `shards` cover whole layers."""
        spec = self.manifest.spec
        if not (classes := spec.config.own_classes):
            return
        # Routed experts are built in, and a rank may hold only some.
        tensors = [s.tensor for s in shards if s.tensor.layer is not None and s.tensor.expert is None]
        now, layers = (
            {each.name: each.shape for each in tensors},
            {(each.stack, each.layer) for each in tensors},
        )
        was = {
            each.name: each.shape
            for depth in spec.config.stacks
            for number in range(depth.layers)
            if (depth.stack, number) in layers
            for each in spec.layer_tensors(depth, number)
            if each.expert is None
        }
        for name in sorted(now.keys() | was.keys()):
            if now.get(name) != was.get(name):
                then, present = (
                    f"of shape {list(side[name])}" if name in side else "absent" for side in (was, now)
                )
                raise UserError(
                    f"{' or '.join(classes)} has changed since {self.folder} was saved: {name} was {then}, "
                    f"and is now {present}. A new run can take the other tensors with train.init_partial=true"
                )

    def record_of(self, shard: Shard) -> TensorRecord:
        record = self.manifest.tensors.get(shard.name)
        if record is None or (record.shape, record.order == "columns") != (shard.shape, shard.column_major):
            problem = f"lacks {shard.name} of shape {list(shard.shape)}"
            raise DamagedCheckpoint.at(self.folder / MANIFEST, problem)
        return record

    def _places(self, shard: Shard, kind: str, out: Tensor) -> Iterator[tuple[str, int, Tensor]]:
        record, span = self.record_of(shard), shard.span
        if kind not in record.kinds:
            raise UserError(f"{self.folder} has no {kind} of {shard.name}, which {record.optimizer} trained")
        for piece in record.pieces:
            start, stop = max(piece.start, span.start), min(piece.stop, span.stop)
            if start < stop:
                offset = piece.offsets[record.kinds.index(kind)] + FLOAT_BYTES * (start - piece.start)
                yield piece.file, offset, out[start - span.start : stop - span.start]

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        path, expected = self.folder / name, self.manifest.files[name].size
        with reading(path):
            if not path.is_file():  # Opening a pipe would block.
                raise DamagedCheckpoint.at(path, "is missing")
            if (size := path.stat().st_size) != expected:
                raise DamagedCheckpoint.at(path, f"has {size:,} bytes instead of {expected:,}")
            with path.open("rb") as file:
                yield file

    def _blocks(self, name: str) -> Iterator[memoryview]:
        with self._open(name) as file:
            for number in range(len(self.manifest.files[name].checksums)):
                yield self._hold_block(file, name, number)

    def _hold_block(self, file: BinaryIO, name: str, number: int) -> memoryview:
        record, start = self.manifest.files[name], number * len(self._block)
        block = memoryview(self._block)[: record.size - start]
        if self._block_held != (name, number):
            self._block_held = None
            file.seek(start)
            self.bytes_read += file.readinto(block)  # type: ignore[attr-defined]
            if checksum(block) != record.checksums[number]:
                where = f"bytes {start:,} to {start + len(block):,}"
                raise DamagedCheckpoint.at(self.folder / name, f"does not match its checksum in {where}")
            self._block_held = (name, number)
        return block
