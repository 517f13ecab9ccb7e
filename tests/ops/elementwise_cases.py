"""The kernels beside the fused op, and its sharing form, on seeded shapes against float64."""

import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from megadeep.ops.attention import Heads
from megadeep.ops.cross_entropy import Objective
from megadeep.ops.dropout import Dropout, keep_mask
from megadeep.ops.elementwise.rotary import unpacked
from megadeep.ops.fused_norm.formulas import NormParameters, NormSettings
from megadeep.ops.recomputing import origin_of
from megadeep.ops.rotary import Rotation
from megadeep.ops.streams.formulas import Mixing, StreamSettings, Write
from tests.ops.cases import BF16, F32, TOLERANCES

DEFINITIONS = {
    "gelu": lambda x: x * (1 + (x / 2**0.5).erf()) / 2,
    "gelu-tanh": lambda x: x * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x.clamp(min=0),
    "swiglu": lambda x: (halves := x.chunk(2, dim=1))[0] * halves[1] / (1 + (-halves[1]).exp()),
}


class Case:
    """Every third one has tensors that are aligned to their element only."""

    def __init__(self, backend, seed):
        self.backend, self.seed, self.pick = backend, seed, random.Random(seed).choice
        self.dtype, self.generator = (F32, BF16)[seed % 2], torch.Generator().manual_seed(seed)

    def normal(self, *shape, scale=2.0, dtype=None):
        return self.placed((scale * torch.randn(shape, generator=self.generator)).to(dtype or self.dtype))

    def placed(self, values):
        skipped = int(self.seed % 3 == 2)
        memory = values.new_empty(values.numel() + skipped, device=self.backend.device)
        return memory[skipped:].view(values.shape).copy_(values)

    def expect(self, name, found, want, dtype=None, size=1):
        """Sums in fp32 of terms that are rounded to the case's dtype are as exact as that dtype."""
        assert (found.dtype, found.shape) == (dtype or self.dtype, want.shape)
        error = (found.detach().cpu().double() - want).abs().max()
        assert error <= TOLERANCES[self.dtype] * max(want.abs().max(), size), (
            f"{name} is off, seed {self.seed}"
        )


def exact(x):
    return x.detach().cpu().double()


def check_activation(backend, seed):
    case, name = Case(backend, seed), list(DEFINITIONS)[seed // 6 % 3]
    rows, width = case.pick([1, 7, 33, 100]), case.pick([1, 23, 64, 264, 528])
    x, upstream = case.normal(rows, width * (2 if name == "swiglu" else 1)), case.normal(rows, width)
    want = DEFINITIONS[name](leaf := exact(x).requires_grad_())
    (want_grad,) = torch.autograd.grad(want, leaf, exact(upstream))
    activation, of_bias = backend.activation(name), case.placed(torch.ones(x.shape[1]))
    case.expect("the output", out := activation.kernel(x), want)
    case.expect("the gradient", activation.redo(x, case.placed(upstream), None)[1], want_grad)
    again, grad = activation.redo(x, upstream, of_bias)
    assert torch.equal(again, out)
    case.expect("the gradient", grad, want_grad)
    case.expect("the bias's gradient", of_bias, 1 + want_grad.sum(dim=0), F32)


def turned(qkv, heads, batch, base):
    """Queries, keys and values [batch, heads, length, width]. A pair of channels is a complex number."""
    by_head = qkv.unflatten(0, (batch, -1)).unflatten(2, (-1, heads.width)).transpose(1, 2)
    q, k, v = by_head.split([heads.queries, heads.keys, heads.keys], dim=1)
    if base is None:
        return q, k, v
    speeds = base ** -(torch.arange(heads.width // 2, dtype=torch.float64) * 2 / heads.width)
    turns = (1j * torch.arange(q.shape[2])[:, None] * speeds).exp()
    q, k = (torch.complex(*x.chunk(2, dim=3)) * turns for x in (q, k))
    return torch.cat([q.real, q.imag], dim=3), torch.cat([k.real, k.imag], dim=3), v


def check_rotary(backend, seed):
    """Gradients come in any of the orders that attention's kernels use. Without a base, it only packs."""
    case, base = Case(backend, seed), None if seed % 5 > 2 else 100.0
    keys, batch, length = case.pick([1, 2]), case.pick([1, 3]), case.pick([1, 5, 35])
    heads = Heads(keys * case.pick([1, 3]), keys, case.pick([2, 6, 16, 24, 128] if base else [1, 7, 16, 128]))
    rotation = base and Rotation.at(torch.arange(length, device=backend.device), heads.width, base)
    qkv = case.normal(batch * length, (heads.queries + 2 * keys) * heads.width).requires_grad_()
    want = turned(leaf := exact(qkv).requires_grad_(), heads, batch, base)
    upstream = []
    for each in want:
        order = case.pick([(0, 1, 2, 3), (0, 2, 1, 3), (2, 1, 0, 3)])
        upstream.append(case.normal(*each.permute(order).shape).permute(order))
    (want_grad,) = torch.autograd.grad(want, leaf, [exact(each) for each in upstream])

    bias = SimpleNamespace(main_grad=case.placed(torch.ones(qkv.shape[1])))
    routes = [unpacked(case.placed(qkv), heads, batch, rotation, (given,), backend) for given in (bias, None)]
    if base:
        routes.append(turned(backend.rotate(qkv.clone(), heads, rotation), heads, batch, None))
    for found in routes:
        case.expect("the output", torch.cat(found, dim=1), torch.cat(want, dim=1))
        case.expect("the gradient", torch.autograd.grad(found, qkv, upstream)[0], want_grad)
    case.expect("the bias's gradient", bias.main_grad, 1 + want_grad.sum(dim=0), F32)


def check_cross_entropy(backend, seed):
    """Each rank's padding holds NaN, which must reach nothing."""
    case, steps = Case(backend, seed), backend.cross_entropy
    rows, size, ranks = case.pick([1, 9, 20]), case.pick([3, 259, 1000, 9001]), case.pick([1, 2, 3])
    smoothing, z_loss = case.pick([0.0, 0.1]), case.pick([0.0, 0.01])
    logits = case.normal(rows, size, scale=case.pick([1.0, 30.0])) + case.pick([0.0, -200.0])
    targets = torch.randint(size, (rows,), generator=case.generator)
    targets[0], targets[2::3] = size - 1, -100
    upstream, leaf = case.normal(rows, dtype=F32), exact(logits).requires_grad_()
    want = F.cross_entropy(leaf, targets, reduction="none", label_smoothing=smoothing)
    want = want + z_loss * leaf.logsumexp(dim=1).square() * (targets >= 0)
    (want_grad,) = torch.autograd.grad(want, leaf, exact(upstream))

    shares, targets, multiple = [], targets.to(backend.device), case.pick([1, 64])
    for rank in range(ranks):
        ids = range(size * rank // ranks, size * (rank + 1) // ranks)
        padded = F.pad(logits[:, ids.start : ids.stop], (0, -len(ids) % multiple), value=torch.nan)
        shares.append((case.placed(padded), Objective(ids, size, smoothing, z_loss)))
    summaries = torch.cat([steps.summarise(held, targets, objective) for held, objective in shares])
    log_sums, losses = steps.combine(summaries, targets, shares[0][1])
    # The loss is computed in fp32 from the logits as they are, whatever their dtype.
    assert torch.allclose(exact(losses), want, rtol=1e-5, atol=1e-4), f"the loss is off, seed {seed}"
    grads = []
    for held, objective in shares:
        assert steps.differentiate(held, targets, log_sums, upstream, objective) is held
        assert not held[:, len(objective.ids) :].any(), "the padding has a gradient"
        grads.append(held[:, : len(objective.ids)])
    case.expect("the gradient", torch.cat(grads, dim=1), want_grad)


def check_streams(backend, seed):
    """A layer of two or three sublayers. Each branch is drawn, and each read gets a drawn gradient."""
    case = Case(backend, seed)
    pick, normal = case.pick, case.normal
    # A row of 3 may have almost no variance, and its norm then magnifies the rounding of what is saved.
    width = 8200 if seed in (12, 13) else [3 if case.dtype == F32 else 17, 23, 32, 264, 1040][seed // 2 % 5]
    rows, streams = pick([1, 7, 150 if width < 100 else 14]) if width < 8000 else 2, pick([2, 3, 4])
    count, rms, rate, after = pick([2, 3]), pick([True, False]), pick([0, 0.25]), seed // 2 % 2 == 0
    settings, normed = StreamSettings(rms, 1.5 if after else 1.0, 1e-2, case.dtype), streams if after else 1
    drawn = {"x": normal(rows, streams, width, dtype=F32)}
    for n in range(count):
        sizes = {"read": streams, "write": streams, "weight": normed * width}
        sizes |= {} if rms else {"bias": normed * width, "branch_bias": width}
        drawn |= {(name, n): normal(size, scale=0.3, dtype=F32).add_(1) for name, size in sizes.items()}
        drawn["branch", n] = normal(rows, width)
    keys = torch.randint(2**62, (rows,), generator=case.generator).to(backend.device)
    upstream = [*(normal(rows, width) for _ in range(count)), normal(rows, streams, width, dtype=F32)]
    leaves = {name: exact(each).requires_grad_() for name, each in drawn.items()}

    def norm(x, n):
        x = x if rms else x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + 1e-2).sqrt() * leaves["weight", n].view(x.shape[1:])
        return x if rms else x + leaves["bias", n].view(x.shape[1:])

    want, x = [], leaves["x"]
    for n in range(count):
        read = torch.einsum("s,tsh->th", leaves["read", n], x)
        want.append(read if after else norm(read, n))
        kept = keep_mask(Dropout(rate, keys, n), width).cpu() if rate else 1
        update = (leaves["branch", n] + leaves.get(("branch_bias", n), 0)) * kept / (1 - rate)
        x = settings.alpha * x + torch.einsum("s,th->tsh", leaves["write", n], update)
        x = norm(x, n) if after else x
    torch.autograd.backward([*want, x], list(map(exact, upstream)))

    def mixing(name, n):
        has_norm = after == (name == "write")
        return Mixing(
            drawn[name, n], *(drawn.get((part, n)) if has_norm else None for part in ("weight", "bias"))
        )

    def layer():
        steps = [backend.mix_streams(drawn["x"], None, mixing("read", 0), settings, None)]
        for n in range(count):
            dropout = Dropout(rate, keys, n) if rate else None
            write = Write(mixing("write", n), drawn["branch", n], drawn.get(("branch_bias", n)), dropout)
            read = mixing("read", n + 1) if n + 1 < count else None
            steps.append(backend.mix_streams(steps[-1].streams, write, read, settings, steps[-1].trail))
        return [*(step.read.to(case.dtype) for step in steps[:-1]), steps[-1].streams]

    for each in drawn.values():
        each.requires_grad_().grad = case.placed(torch.ones_like(each))
    found = layer()
    with torch.no_grad():
        torch.testing.assert_close(layer(), found, rtol=0, atol=0)
    torch.autograd.backward(found, upstream)
    for got, expected in zip(found, [*want, x], strict=True):
        case.expect("the output", got, expected.detach(), got.dtype)
    for name, each in drawn.items():
        # A share's gradient may cancel to nothing, and its terms' rounding stays. They are about 2 × 2 each.
        size = 4 * (rows * width) ** 0.5 if name[0] in ("read", "write") else 1
        case.expect(f"the gradient of {name[0]}", each.grad, 1 + leaves[name].grad, each.dtype, size)


def check_sharing(backend, seed):
    """The fused op under selective recomputation. Some weights are zero, and some too small to invert."""
    case, has_bias, skip_rule = Case(backend, seed), seed // 6 % 2, seed // 12 == 2
    rows, width, rms = case.pick([1, 7, 100]), case.pick([23, 64, 528, 1000]), case.pick([False, True])
    drawn = {"x": case.normal(rows, width, dtype=F32), "branch": case.normal(rows, width)}
    drawn |= {name: case.normal(width, dtype=F32) for name in ("weight", "bias")[: 1 + has_bias]}
    drawn["weight"][:6] = torch.tensor([0.0, -0.0, 1e-44, -1e-30, 2e-12, -1e-6])
    upstream = case.normal(rows, width, dtype=F32), case.normal(rows, width)

    leaves = {name: exact(each).requires_grad_() for name, each in drawn.items()}
    total = leaves["x"] if skip_rule else 3 * leaves["x"] + leaves["branch"]
    centred = total if rms else total - total.mean(dim=1, keepdim=True)
    want = centred * (centred.square().mean(dim=1, keepdim=True) + 1e-5).rsqrt() * leaves["weight"]
    want = want + leaves.get("bias", 0)
    want = 3 * want + leaves["branch"] if skip_rule else want
    want.backward(exact(upstream[0]) + exact(upstream[1]))

    for name, each in drawn.items():
        each.requires_grad_().grad = None if name in ("x", "branch") else torch.zeros_like(each)
    parameters = NormParameters(drawn["weight"], drawn.get("bias"), None)
    settings = NormSettings(skip_rule, rms, 3.0, 1e-5)
    out, copy = backend.add_norm_sharing(drawn["x"], drawn["branch"], parameters, settings, None)
    copy = out if copy is None else copy
    torch.autograd.backward((out, copy), upstream)
    recompute, source = origin_of(copy)
    case.expect("the output", out, want.detach(), F32)
    case.expect("the recomputed copy", recompute(source), want.detach())
    for name, each in drawn.items():
        case.expect(f"the gradient of {name}", each.grad, leaves[name].grad, each.dtype)


CHECKS = {"activation": check_activation, "rotary": check_rotary, "cross_entropy": check_cross_entropy}
CHECKS |= {"streams": check_streams, "sharing": check_sharing}


def check_seeds(kernel, backend, count=36):
    for seed in range(count):
        CHECKS[kernel](backend, seed)
