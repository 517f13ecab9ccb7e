"""The promise, as assertions: a split run against one process."""

import pytest
import torch

from tests.runs import assert_same_bits, lines

TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}


def assert_same_gradients(found, expected, tolerance):
    assert found.keys() == expected.keys()
    whole = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    scalars = [gradient.norm() for gradient in expected.values() if gradient.numel() == 1]
    for name, want in expected.items():
        # A key's bias shifts all scores of a query alike, so its true gradient is 0 and all else is rounding.
        scale = whole if name.endswith((".k.bias", ".k_norm.bias")) else want.norm()
        if (
            want.numel() == 1
        ):  # Its terms may happen to cancel, and then its own size is no measure of theirs.
            scale = max(scale, torch.stack(scalars).median())
        assert (found[name] - want).norm() <= tolerance * scale, name


def assert_same_run(split, single, precision="fp32"):
    """`tests.runs.train` has already checked that all copies of a parameter are bit-equal."""
    tolerance = TOLERANCE[precision]
    assert_same_bits(split.first, single.first)
    if precision == "fp32":
        assert_same_gradients(split.gradients, single.gradients, tolerance)
    else:
        found, want = (
            torch.cat([run.gradients[n].flatten() for n in single.gradients]) for run in (split, single)
        )
        assert (found - want).norm() <= tolerance * want.norm()
        # A small tensor's gradient is noisier than the whole, but none may be missing or doubled.
        assert_same_gradients(split.gradients, single.gradients, 0.25)
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(split.column(key), single.column(key), rtol=tolerance, atol=0)
    signals = [lines(run.folder / "layers.jsonl") for run in (split, single)]
    assert signals[1]
    for found, want in zip(*signals, strict=True):
        assert found.pop("stack") == want.pop("stack")
        loads, wanted = (torch.tensor(each.pop("expert_tokens", [])) for each in (found, want))
        # In bf16, rounding may send a token whose best experts are nearly level to another one.
        assert loads.sum() == wanted.sum()
        assert (loads - wanted).abs().sum() <= (precision == "bf16") * 0.05 * wanted.sum()
        assert found == pytest.approx(want, rel=tolerance)
    assert split.column("tokens") == single.column("tokens")
    valid = [lines(run.folder / "metrics.jsonl")[-1]["valid_loss"] for run in (split, single)]
    torch.testing.assert_close(*valid, rtol=tolerance, atol=0)
