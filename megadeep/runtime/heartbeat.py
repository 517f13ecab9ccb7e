"""Detects a rank that is dead, frozen or unreachable, and a job that makes no progress.

Every second, each rank writes a beat to the job's key-value store, and reads the next rank's. Time is counted
in a thread's sleeps and not by the clock, so a job that is suspended as a whole does not time out.
"""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from megadeep.config.training import RunConfig
from megadeep.runtime import sentinel, stacks
from megadeep.runtime.launch import Launch

_BEAT_SECONDS = 1.0
_ROLL_CALL_BEATS = 3
_SENTINEL_GRACE_SECONDS = 5  # The others should name a frozen rank before it is killed.
_MOST_NAMED = 8


class Beat(NamedTuple):
    number: int
    place: str  # of the rank's main thread


class Heartbeat:
    """Watches the job from one rank's threads.

    `hosts` has every rank's host name. `token` is the same on all ranks, and new at each start.
    """

    def __init__(self, config: RunConfig, launch: Launch, hosts: Sequence[str], token: str) -> None:
        self.config, self.launch, self.hosts, self.token = config, launch, hosts, token
        self.next_rank = (launch.rank + 1) % launch.size
        self._since = {"progress": 0.0, "store": 0.0, "next rank": 0.0}  # seconds without a sign of each
        self._roll: list[list[Beat]] | None = None  # everyone's beats, once someone asks for them
        self._stopped = threading.Event()
        self._failure_key = f"megadeep/{token}/failure"

    @contextmanager
    def beating(
        self, on_trouble: Callable[[str], None], on_failure: Callable[[int | None], None]
    ) -> Iterator[None]:
        """Runs the heartbeat's threads during the block.

        `on_trouble` gets the description of a hang. `on_failure` gets the exit status that another rank has
        announced, or None while the store cannot be reached.
        """
        # A call to the store can block for ever, so `_judge` keeps the time and only `_pulse` calls it.
        threads = [
            threading.Thread(target=self._judge, args=(on_trouble, on_failure), name="judge", daemon=True)
        ]
        if self.launch.size > 1:
            threads.append(
                threading.Thread(target=self._pulse, args=(on_failure,), name="pulse", daemon=True)
            )
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stopped.set()
            for thread in threads:
                thread.join(2 * _BEAT_SECONDS)

    def progressed(self) -> None:
        self._since["progress"] = 0

    def announce(self, status: int) -> None:
        """Tells all ranks of a failure through the store. NFS could hide a new file for up to a minute."""

        def write() -> None:
            with suppress(dist.DistError):
                self._connect().set(self._failure_key, str(status))

        if self.launch.size > 1:
            writer = threading.Thread(target=write, daemon=True)
            writer.start()
            writer.join(2 * _BEAT_SECONDS)

    def linger(self) -> None:
        """Delays the exit of rank 0, which serves the store, until other hosts have read its announcement."""
        if self.launch.rank == 0 and len(set(self.hosts)) > 1:
            time.sleep(2 * _BEAT_SECONDS)

    def find_silent(self) -> str | None:
        """Names the ranks whose beats have stopped, to explain a broken connection. It takes seconds."""
        if not (roll := self._call_roll()):
            return f"{self._name([0])} does not answer" if self.launch.rank else None
        silent = [rank for rank, (early, late) in enumerate(zip(*roll, strict=True)) if early == late]
        return f"{self._name(silent)} stopped answering" if silent else None

    def _judge(self, on_trouble: Callable[[str], None], on_failure: Callable[[int | None], None]) -> None:
        patience = self.config.silence_seconds + _SENTINEL_GRACE_SECONDS
        with sentinel.watching(patience if self.launch.size > 1 else None) as reassure:
            while not self._stopped.wait(_BEAT_SECONDS):
                reassure()
                for sign in self._since:
                    self._since[sign] += _BEAT_SECONDS
                if self.launch.size > 1 and self._since["store"] > 2 * _BEAT_SECONDS:
                    on_failure(None)
                if trouble := self._trouble():
                    on_trouble(trouble)

    def _trouble(self) -> str | None:
        silence, stall = self.config.silence_seconds, self.config.stall_seconds
        if self.launch.size > 1 and self._since["next rank"] > silence:
            limit = f"run.silence_seconds={silence:g}"
            if self._since["store"] > silence / 2:
                return f"{self._name([self.launch.rank])} has not reached {self._name([0])} for {limit}"
            return f"{self._name([self.next_rank])} has been silent for {limit}: dead, frozen or cut off"
        if self._since["progress"] <= stall:
            return None
        beats = roll[-1] if (roll := self._call_roll()) else []
        return f"the job has made no progress for run.stall_seconds={stall:g}{self._suspects(beats)}"

    def _suspects(self, beats: list[Beat]) -> str:
        """Names the ranks that a stalled job may be waiting for.

        Those are the ranks that are not in a transfer. If no rank is in one, they are the ranks that are at
        another line than most.
        """
        places = Counter(beat.place for beat in beats)
        if len(places) < 2:
            return ""
        usual = stacks.WAITING if stacks.WAITING in places else places.most_common(1)[0][0]
        odd = self._name([rank for rank, beat in enumerate(beats) if beat.place != usual])
        if usual == stacks.WAITING:
            return f"; the others wait for {odd}"
        return f"; {places[usual]} rank(s) are at {usual}, but not {odd}"

    def _call_roll(self) -> list[list[Beat]]:
        """Reads all ranks' beats twice, a few seconds apart. Returns [] if the store does not answer."""
        roll = self._roll = []
        for _ in range(2 * _ROLL_CALL_BEATS if self.launch.size > 1 else 0):
            time.sleep(_BEAT_SECONDS)
            if len(roll) > _ROLL_CALL_BEATS:
                return [roll[0], roll[-1]]
        return []

    def _connect(self) -> dist.TCPStore:
        address, patience = str(self.launch.address), timedelta(seconds=self.config.silence_seconds)
        return dist.TCPStore(address, self.launch.port, timeout=patience, wait_for_workers=False)

    def _pulse(self, on_failure: Callable[[int | None], None]) -> None:
        keys = [f"megadeep/{self.token}/{rank}" for rank in range(self.launch.size)]
        store, number, heard = None, 0, 0
        while not self._stopped.wait(_BEAT_SECONDS if number else 0):
            number += 1
            try:
                if store is None:
                    store = self._connect()
                    # The next rank may never beat, and a read of a missing key would block.
                    store.compare_set(keys[self.next_rank], "", json.dumps(Beat(0, "")))
                store.set(keys[self.launch.rank], json.dumps(Beat(number, stacks.whereabouts())))
                latest = Beat(*json.loads(store.get(keys[self.next_rank]))).number
                self._since["store"] = 0
                if latest != heard:
                    heard, self._since["next rank"] = latest, 0
                if store.check([self._failure_key]):
                    on_failure(int(store.get(self._failure_key)))
                if (roll := self._roll) is not None and store.check(keys):
                    roll.append([Beat(*json.loads(value)) for value in store.multi_get(keys)])
            except dist.DistError:  # The link may come back; if not, the judge notices.
                store = None

    def _name(self, ranks: Sequence[int]) -> str:
        named = ", ".join(f"rank {rank} on {self.hosts[rank]}" for rank in ranks[:_MOST_NAMED])
        return named + (f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else "")
