import pytest
import torch
import torch.nn.functional as F

from megadeep.ops import cross_entropy
from megadeep.rules import RULES
from tests.engine.comparison import assert_same_gradients
from tests.model.models import ARCHS, END, PAD, named_gradients, random_inputs, random_model
from tests.model.reference import Reference

OPTIONS = [
    {"positions": "rope", "rope_base": 50},
    {"kv_heads": 2},
    {"kv_heads": 1, "positions": "rope"},
    {"activation": "swiglu", "ffn_hidden": 29},
    {"activation": "relu"},
    {"activation": "gelu-tanh", "head_dim": 6},
    {"norm": "rmsnorm"},
    {"norm": "rmsnorm", "residual": "deepnorm-skip", "norm_eps": 0.1},
    {"tie_embeddings": False},
    {"embedding_gradient": 0.1},
    {"alpha": 2.5, "beta": 0.3},
    {"attend_across_documents": False},
    {"bias": False, "embed_norm": True},
    {"bias": False, "embed_norm": False, "residual": "pre-ln", "qk_norm": True},
    {"qk_norm": True, "kv_heads": 2, "positions": "rope"},
    {"qk_norm": True, "norm": "rmsnorm"},
    {"qk_norm": "all-heads", "kv_heads": 2, "positions": "rope"},
]


def assert_matches_its_equations(**settings):
    model, inputs = random_model(**settings), random_inputs(settings["arch"])
    reference = Reference(model.spec.config, model.named_weights(), END, PAD)
    found, want = model(*inputs), reference.logits(*inputs[::-1])
    torch.testing.assert_close(found.double(), want, rtol=1e-4, atol=1e-4)
    upstream = torch.randn(want.shape, generator=torch.Generator().manual_seed(2))
    found.backward(upstream)
    want.backward(upstream.double())
    trained = {name: w.grad for name, w in reference.weights.items() if not name.endswith(".balance")}
    assert_same_gradients(named_gradients(model), trained, 1e-4)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_matches_its_equation(arch, rule):
    assert_matches_its_equations(arch=arch, residual=rule)


@pytest.mark.parametrize(
    ("arch", "options"),
    [(a, o) for a in ARCHS for o in OPTIONS if a != "encoder-decoder" or "attend_across_documents" not in o],
    ids=str,
)
def test_each_option_matches_its_equation(arch, options):
    assert_matches_its_equations(arch=arch, **options)


@pytest.mark.parametrize("positions", ["learned", "rope"])
def test_padding_changes_no_logit(positions):
    source, target = torch.randint(END, (2, 1, 4), generator=torch.Generator().manual_seed(0))
    padded_source, padded_target = (F.pad(tokens, (0, 5), value=PAD) for tokens in (source, target))
    translator = random_model(arch="encoder-decoder", positions=positions)
    torch.testing.assert_close(translator(padded_source, padded_target)[:, :4], translator(source, target))
    encoder = random_model(arch="encoder", positions=positions)
    torch.testing.assert_close(encoder(padded_source)[:, :4], encoder(source))
    assert encoder(torch.full((1, 9), PAD)).isfinite().all()


def test_a_document_is_blind_to_the_one_before_it():
    model = random_model(positions="rope", attend_across_documents=False)
    packed = torch.tensor([[1, 2, 3, END, 4, 5, 6]])
    torch.testing.assert_close(model(packed)[:, 3:], model(packed[:, 3:]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("smoothing", "z_loss"), [(0, 0), (0.1, 0), (0, 0.01), (0.2, 0.5)])
def test_cross_entropy_matches_pytorch(smoothing, z_loss, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(cross_entropy, "elements_at_once", lambda *arguments: 5 * 37)
    stream = (300 + 30 * torch.randn(24, 24, generator=generator, dtype=torch.float64)).requires_grad_()
    targets = torch.randint(37, (24,), generator=generator)
    targets[2:6] = -100
    head = random_model().double().stage.head
    found, logits = head.cross_entropy(stream, targets, smoothing, z_loss), stream @ head.weight[:37].T
    want = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    want = want + z_loss * logits.logsumexp(-1) ** 2 * (targets >= 0)
    torch.testing.assert_close(found, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss.sum(), (stream, head.weight)) for loss in (found, want))
    )


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (torch.zeros(4, dtype=torch.long), r"\[batch, length\]"),
        (torch.zeros(1, 4), "token ids"),
        (torch.zeros(1, 10, dtype=torch.long), "9 positions"),
        (torch.tensor([[37]]), "0 to 36"),
    ],
)
def test_wrong_tokens_are_refused(tokens, message):
    with pytest.raises(ValueError, match=message):
        random_model()(tokens)
