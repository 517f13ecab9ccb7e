"""The clock of `plan` and of the dry run, on traces whose times can be worked out by hand."""

import random

import pytest

from megadeep.description.work import Kernel
from megadeep.errors import RunError
from megadeep.plan.events import (
    Collective,
    Graph,
    HostCopy,
    Launch,
    Mark,
    RankTrace,
    Synchronise,
    Transfer,
    Wait,
)
from megadeep.plan.gpus import H100
from megadeep.plan.replay import bundled, step_seconds


def kernel(milliseconds):
    return Launch(0, Kernel("copy", "", "other", 2.7e9 * milliseconds), "")


def milliseconds(*ranks):
    end = [Mark(0, -1), Synchronise((-1,), "the end")]
    return 1e3 * step_seconds([RankTrace(rank, [[*events, *end]]) for rank, events in ranks], H100.best)


def test_the_slower_of_host_and_gpu_sets_the_pace():
    assert milliseconds((0, [kernel(1)] * 100)) == pytest.approx(100.025)
    assert milliseconds((0, [kernel(0.01)] * 100)) == pytest.approx(2.51)
    assert milliseconds((0, [Graph([kernel(0.01)] * 100)])) == pytest.approx(0.125 + 1)


def test_the_host_runs_only_so_far_ahead():
    assert milliseconds((0, [kernel(100), *[kernel(0.002)] * 3024])) == pytest.approx(100 + 50, abs=0.1)


def test_kernels_on_different_streams_share_the_gpu():
    lanes = [event for lane in (1, 2, 0, 3) for event in (kernel(5)._replace(stream=lane), Mark(lane, lane))]
    assert milliseconds((0, [*lanes, *(Wait(0, lane) for lane in (1, 2, 3))])) == pytest.approx(20.025)


def test_a_side_stream_that_waits_for_a_transfer_holds_up_no_other():
    side = [HostCopy(1, 520e6, True), kernel(1)._replace(stream=1), Mark(1, 0)]  # 10 ms, and 1
    assert milliseconds((0, [*side, kernel(20), Wait(0, 0)])) == pytest.approx(21, abs=0.1)


def test_a_collective_hides_until_it_is_waited_for():
    begin = [Collective(1, "all-reduce", "data", tuple(range(64)), 3.5e9), Mark(1, 0)]  # 10 ms
    assert milliseconds((0, [*begin, kernel(8), Wait(0, 0)])) == pytest.approx(10, abs=0.1)
    assert milliseconds((0, [*begin, Wait(0, 0), kernel(8)])) == pytest.approx(18, abs=0.1)


def test_host_copies_hide_behind_kernels_and_queue_by_direction():
    def beside_a_kernel(*directions):
        copies = [HostCopy(lane, 520e6, to_gpu) for lane, to_gpu in enumerate(directions, 1)]  # 10 ms each
        waits = [event for copy in copies for event in (Mark(copy.stream, 0), Wait(0, 0))]
        return milliseconds((0, [*copies, kernel(8), *waits]))

    assert beside_a_kernel(True, False) == pytest.approx(10, abs=0.1)
    assert beside_a_kernel(True, True) == pytest.approx(20, abs=0.1)


@pytest.mark.parametrize(("peer", "link"), [(1, 350 / 80), (8, 10)])
def test_a_receiver_waits_for_its_sender_and_the_link(peer, link):
    sender = [kernel(5), Transfer(0, "world", peer, True, 350e6)]
    receiver = [Transfer(0, "world", 0, False, 350e6), kernel(3)]
    assert milliseconds((0, sender), (peer, receiver)) == pytest.approx(5 + link + 3, abs=0.1)


def test_two_ranks_that_both_send_first_would_hang():
    ranks = [(rank, [Transfer(0, "world", 1 - rank, sends, 8) for sends in (True, False)]) for rank in (0, 1)]
    with pytest.raises(RunError, match="would hang"):
        milliseconds(*ranks)


def test_a_prefetched_transfer_holds_up_only_a_receiver_that_is_early():
    send, receive = (Transfer(0, "on", peer, bool(peer), 0.8e9, prefetched=True) for peer in (1, 0))  # 10 ms
    assert milliseconds((0, [kernel(5), send, kernel(9)]), (1, [receive, kernel(3)])) == pytest.approx(
        18, abs=0.1
    )
    assert milliseconds((0, [send]), (1, [kernel(20), receive, kernel(3)])) == pytest.approx(23, abs=0.1)


@pytest.mark.parametrize("seed", range(8))
def test_bundles_take_as_long_as_their_launches(seed):
    """Some of them keep the host waiting for the GPU, and some the GPU for the host."""
    pick = random.Random(seed).choice
    passes = [[kernel(pick([0.002, 0.02, 0.1]))] * pick([1, 40, 700, 2500]) for _ in range(12)]
    one_by_one = milliseconds((0, [launch for launches in passes for launch in launches]))
    assert milliseconds((0, [bundled(launches, H100.best) for launches in passes])) == pytest.approx(
        one_by_one, rel=1e-6
    )
