import math
import random
from collections import defaultdict

import pytest

from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.spec import VocabularySpec
from megadeep.model.stage import Stage
from megadeep.model.transformer import Transformer
from megadeep.optim.buckets import plan_buckets
from megadeep.optim.buffers import plan_buffers
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import slots_of
from megadeep.rules import RULES
from tests.model.models import ARCHS, spec_of


@pytest.mark.parametrize("seed", range(40))
def test_the_owned_spans_of_any_layout_tile_every_tensor_once(seed):
    pick = random.Random(seed)
    tensor, stages, data = pick.choice([1, 2, 3]), pick.randint(1, 4), pick.randint(1, 7)
    spec = spec_of(
        arch=pick.choice(ARCHS),
        residual=pick.choice(list(RULES)),
        activation=pick.choice(["gelu", "swiglu"]),
        tie_embeddings=pick.random() < 0.5,
        layers=pick.randint(4, 6),
        heads=6,
        ffn_hidden=pick.randint(3, 50),
        vocabulary=VocabularySpec(pick.randint(3, 300)),
    )
    spans = defaultdict(list)
    for number, plan in enumerate(plan_stages(spec, stages)):
        for tensor_rank in range(tensor):
            slots = slots_of(Stage(spec, [plan], Runtime(TensorGroup(tensor_rank, tensor))))
            for buffer in plan_buffers(slots, lambda _: data):
                if (tensor_rank and not buffer.parameter_group.split) or (
                    number and buffer.parameter_group.shared_by_stages
                ):
                    continue
                assert buffer.numel % data == 0
                share = buffer.numel // data
                for data_rank in range(data):
                    for shard, offset in buffer.owned_by(data_rank):
                        assert 0 <= offset <= share - len(shard.span)
                        spans[shard.name] += shard.span
    whole = Transformer(spec).named_weights()
    assert {n: sorted(s) for n, s in spans.items()} == {
        n: list(range(math.prod(w.shape))) for n, w in whole.items()
    }


def test_buckets_grow_from_one_layer_and_span_no_two_stages():
    first, _, third, _ = plan_stages(spec_of(layers=160), 4)
    buckets = plan_buckets([first, third], data_ranks=2)
    held = [layer for plan in (first, third) for layers in plan.layers.values() for layer in layers]
    assert [layer for bucket in buckets for layer in bucket.layers] == held
    sizes, full = [len(bucket.layers) for bucket in buckets], math.ceil(len(held) / 16)
    assert sizes[:4] == [1, 2, 4, full] and max(sizes) == full
