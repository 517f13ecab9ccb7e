"""Each matrix reaches one owner whole, on any layout, and the owners' work is even."""

import math
import random

import pytest
import torch
import torch.distributed as dist

from megadeep import load_config
from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.model.stage import Stage
from megadeep.optim import exchange
from megadeep.optim.buffers import BufferKey, plan_buffers
from megadeep.optim.exchange import MatrixExchange, choose_owners, find_matrices
from megadeep.optim.memory import FlatMemory
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import slots_of
from tests.model.models import ARCHS, spec_of
from tests.ranks import on_ranks


def matrix_buffers(spec, tensor_rank, tensor, data, layers_each):
    stage = Stage(spec, plan_stages(spec, 1), Runtime(TensorGroup(tensor_rank, tensor)))
    slots = [slot for block in stage.blocks().values() for slot in slots_of(block) if len(slot.shape) == 2]
    return plan_buffers(
        slots,
        lambda _: data,
        lambda slot: BufferKey(
            slot.parameter_group, "muon", int(slot.shards[0].name.split(".")[2]) // layers_each
        ),
    )


def numbered(shard):
    """Values that tell every element of every matrix apart."""
    return torch.arange(shard.span.start, shard.span.stop) + 4096.0 * (sum(shard.name.encode()) % 512)


def _flipped_in_random_cases(world, seeds):
    rounds = []
    for seed in seeds:
        pick = random.Random(seed)
        tensor, exchange._ELEMENTS_PER_ROUND = pick.choice([1, 2, 4]), pick.choice([500, 3000, 1 << 25])
        shape = {"layers": pick.randint(1, 3), "heads": 4, "hidden": 16, "ffn_hidden": pick.randint(4, 70)}
        spec = spec_of(arch=pick.choice(ARCHS), activation=pick.choice(["gelu", "swiglu"]), **shape)
        (data_rank, tensor_rank), data = divmod(world.rank, tensor), world.size // tensor
        memory = [
            FlatMemory.allocate(buffer, (), data_rank, True, torch.float32, torch.device("cpu"))
            for buffer in matrix_buffers(spec, tensor_rank, tensor, data, pick.randint(1, 3))
        ]
        pieces = [piece for held in memory for piece in held.owned.views_of(held.own_gradients)]
        for shard, gradient in pieces:
            gradient.copy_(numbered(shard))
        matrices = MatrixExchange(memory, dist.group.WORLD, tensor, torch.float32)
        matrices.transform_gradients(lambda batch: batch.copy_(batch.flip(1)))
        for shard, gradient in pieces:
            whole = numbered(shard.of(shard.tensor)).view(shard.tensor.stored_shape)
            assert torch.equal(gradient, whole.flip(0).flatten()[shard.span.start : shard.span.stop]), seed
        rounds.append(len(matrices.rounds))
    return rounds


def test_a_function_of_whole_matrices_comes_back_to_each_piece():
    rounds, *others = on_ranks(4, _flipped_in_random_cases, range(16))
    assert others == [rounds] * 3 and min(rounds) == 1 and max(rounds) > 3


@pytest.mark.parametrize(("tensor", "data"), [(1, 2), (2, 8), (1, 64)])
def test_the_owners_of_a_large_stage_have_even_work_and_a_pair_keeps_most_of_its_matrices(tensor, data):
    model = load_config("deep-7b", ["model.layers=36", "data.train=unread"]).model
    buffers = matrix_buffers(ModelSpec(model, VocabularySpec(64), 16), 0, tensor, data, 3)
    matrices = find_matrices(buffers, tensor)
    owned = choose_owners(matrices, tensor * data)
    assert sorted(id(matrix) for own in owned for matrix in own) == sorted(map(id, matrices))
    loads = [sum(matrix.cost for matrix in own) for own in owned]
    assert max(loads) <= sum(loads) / len(loads) + max(matrix.cost for matrix in matrices)
    kept = sum(p.length for rank, own in enumerate(owned) for m in own for p in m.pieces if p.rank == rank)
    assert data > 2 or kept > 0.8 * sum(math.prod(matrix.shape) for matrix in matrices)
