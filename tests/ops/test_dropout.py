import pytest
import torch

from megadeep import ops
from megadeep.ops.dropout import keep_mask
from megadeep.rng import subkeys

# Consecutive keys are the worst that a caller could pass.
KEYS = torch.arange(1024)


def kept_by_big_integers(key, site, column, rate):
    state = (key + (site + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    high, low = divmod(state ^ state >> 31, 2**32)
    word = (column * 0x9E3779B9 + low) % 2**32
    word = (word ^ word >> 16) * 0x21F0AAAD % 2**32 ^ high
    word = (word ^ word >> 15) * 0x735A2D97 % 2**32
    return word >> 8 >= int(rate * 2**24)


def standardised_mask(rate, site=0):
    mask = keep_mask(ops.Dropout(rate, KEYS, site), 1024).double()
    return (mask - (1 - rate)) / (rate * (1 - rate)) ** 0.5


def z_score(samples, dim=None):
    """Of the mean of samples that should be independent, with mean 0 and variance 1."""
    count = samples.numel() if dim is None else samples.shape[dim]
    return samples.sum(dim) / count**0.5


def test_the_mask_is_the_stated_hash():
    keys = [0, 1, -1, 2**63 - 1, -(2**63)]
    expected = [[kept_by_big_integers(key, 2**40, column, 0.3) for column in range(100)] for key in keys]
    assert keep_mask(ops.Dropout(0.3, torch.tensor(keys), 2**40), 100).tolist() == expected


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_holds_overall_and_varies_by_chance_between_rows_and_columns(rate):
    mask = standardised_mask(rate)
    assert abs(z_score(mask)) < 4
    for dim in (0, 1):
        assert z_score(mask, dim).std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_rows_columns_and_sites_are_uncorrelated(rate):
    mask = standardised_mask(rate)
    neighbours = [mask.roll(lag, dim) for dim in (0, 1) for lag in (1, 2, 3, 8, 16, 256)]
    for other in [*neighbours, standardised_mask(rate, site=1), mask.roll((1, 1), (0, 1))]:
        assert abs(z_score(mask * other)) < 4.5


def test_no_pair_of_columns_is_correlated():
    mask = standardised_mask(0.5)
    z_scores = (mask.T @ mask / len(mask) ** 0.5).triu(1)
    assert z_scores.abs().max() < 6  # the largest of half a million normal values is near 4.8


def test_a_row_keeps_its_mask_wherever_it_lies_in_the_batch():
    whole = ops.apply_dropout(torch.ones(1024, 16), ops.Dropout(0.5, KEYS, 7))
    part = ops.apply_dropout(torch.ones(2, 3, 16), ops.Dropout(0.5, KEYS[10:16].view(2, 3), 7))
    assert torch.equal(part.view(6, 16), whole[10:16])
    assert whole.unique().tolist() == [0, 2]


@pytest.mark.parametrize("rate", [1e-3, 0.1, 0.999])
def test_the_kernels_drop_the_same_elements_even_if_infinite(rate, instruction_set):
    dropout = ops.Dropout(rate, subkeys(0, KEYS), site=2**40)
    x, branch = torch.zeros(1024, 203), torch.full((1024, 203), torch.inf)
    out = ops.skip_norm(x, branch, torch.ones(203), None, 1.0, dropout=dropout, kernels="native")
    assert torch.equal(out, torch.where(keep_mask(dropout, 203), torch.inf, 0))


def test_add_branch():
    x, branch, bias = torch.randn(1024, 8), torch.randn(1024, 8).bfloat16(), torch.randn(8)
    dropout = ops.Dropout(0.5, KEYS, 0)
    expected = x + 2 * (branch.float() + bias) * keep_mask(dropout, 8)
    assert torch.equal(ops.add_branch(x, branch, branch_bias=bias, dropout=dropout), expected)
