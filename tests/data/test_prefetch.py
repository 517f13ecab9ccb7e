import threading

import pytest

from megadeep.data import Prefetcher


def test_results_come_in_order_from_another_thread():
    results = list(Prefetcher(lambda i: (i, threading.get_ident()), 3, 9))
    assert [number for number, _ in results] == [3, 4, 5, 6, 7, 8]
    assert threading.get_ident() not in {thread for _, thread in results}


def test_it_works_ahead_unasked_but_only_to_its_depth():
    fetched = [threading.Event() for _ in range(10)]
    prefetcher = Prefetcher(lambda i: fetched[i].set(), 0, 10, depth=3)
    assert fetched[2].wait(10)
    assert not fetched[3].wait(0.05)
    next(prefetcher)
    assert fetched[3].wait(10)
    prefetcher.close()
    assert list(prefetcher) == []


def test_an_exception_reaches_the_consumer_in_its_place():
    prefetcher = Prefetcher(lambda i: 6 // (2 - i), 0, 5)
    assert [next(prefetcher), next(prefetcher)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(prefetcher)
    assert list(prefetcher) == []


def test_closing_ends_the_thread():
    prefetcher = Prefetcher(lambda i: threading.current_thread(), 0, 10**18)
    thread = next(prefetcher)
    prefetcher.close()
    thread.join(10)
    assert not thread.is_alive()
