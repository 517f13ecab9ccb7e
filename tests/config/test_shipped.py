import pytest

from megadeep import load_config
from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.model.stage import Stage
from megadeep.parallel.shard import slots_of


@pytest.mark.parametrize(
    ("name", "billions"), [("deep-1b", 0.95), ("deep-7b", 7.0), ("deepnet-200", 3.0), ("deepnet-1000", 3.7)]
)
def test_the_large_configs_have_the_sizes_that_the_docs_give(name, billions):
    config = load_config(name)
    spec = ModelSpec(config.model, VocabularySpec(50_257), config.data.seq_len)
    slots = slots_of(Stage(spec, plan_stages(spec, 1), Runtime()))
    assert sum(len(shard.span) for slot in slots for shard in slot.shards) / 1e9 == pytest.approx(
        billions, rel=0.01
    )
