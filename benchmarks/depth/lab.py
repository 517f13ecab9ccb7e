"""Trains runs one after another in this process, and keeps their results so that no run is paid for twice."""

import hashlib
import json
import math
import os
import shutil
import statistics
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import megadeep
from benchmarks.depth import corpora
from benchmarks.runs import PUBLISHED, Settings, events, logged, words
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store
from megadeep.config.loading import resolve_config
from megadeep.config.whole import Config
from megadeep.convert.grow import Growth, grow
from megadeep.model.cuts import model_flops

TASK = {
    "data.valid": corpora.VALID_SHARE,
    "data.valid_samples": 512,
    "model.hidden": 32,
    "model.heads": 2,
    "run.seed": 0,
    "train.steps": 1000,
    "train.global_batch": 8,
    "train.micro_batch": 8,
    "optimizer.lr": 1e-2,
    "optimizer.min_lr": 0,
    "optimizer.warmup_steps": 50,
}
_UNWATCHED = {"train.eval_every": 0, "monitor.layers_every": 0, "monitor.on_spike": "ignore"}
_UNWATCHED |= {"checkpoint.every": 0, "checkpoint.every_minutes": 10, "checkpoint.keep": 1}


class Run(NamedTuple):
    settings: Settings
    config: str = "published"  # or a shipped config, or "defaults" for the keys' own
    corpus: str = "shakespeare"
    grown_from: tuple[int, int, str] | None = None  # the layers at first, the step of growth, and the method

    @classmethod
    def of(cls, layers: int, *settings: Settings) -> "Run":
        """On the common task."""
        return cls(TASK | {"model.layers": layers}).but(*settings)

    def but(self, *settings: Settings) -> "Run":
        return self._replace(settings={k: v for each in (self.settings, *settings) for k, v in each.items()})

    def load(self, more: Settings) -> Config:
        if self.config == "defaults":
            return resolve_config({}, words(self.settings | more))
        return megadeep.load_config(
            PUBLISHED if self.config == "published" else self.config, words(self.settings | more)
        )

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self, sort_keys=True).encode()).hexdigest()[:16]


class Result(NamedTuple):
    loss: float  # on the validation text; of a run that stops early, over its last 25 training steps
    parameters: int
    flops: float  # of the model's forward and backward passes, counted
    cpu_seconds: float
    logit_change: float | None = None  # when it was grown


@dataclass(frozen=True)
class Lab:
    text: Path
    dictionary: Path
    tokenizer: Path  # for the dictionary
    root: Path  # for the runs in progress
    results: Path
    most_layers: int  # deeper runs are left out, unless they are done already
    seeds: int  # and so are further seeds

    def result(self, run: Run) -> Result | None:
        for line in logged(self.results.parent, self.results.stem):
            if line["key"] == run.key:
                return Result(**line["result"])
        if run.settings.get("model.layers", 1) > self.most_layers or run.settings["run.seed"] >= self.seeds:
            return None
        self.root.mkdir(parents=True, exist_ok=True)
        with open(self.root / "log.txt", "a") as log, redirect_stdout(log):
            result = self._grow_and_train(run) if run.grown_from else self._train(run)
        with open(self.results, "a") as file:
            print(json.dumps({"key": run.key, "result": result._asdict(), **run._asdict()}), file=file)
        shutil.rmtree(self.root / run.key)
        return result

    def loss(self, run: Run) -> float | None:
        return result.loss if (result := self.result(run)) else None

    def _train(self, run: Run, folder: Path | None = None) -> Result:
        folder, began = folder or self.root / run.key, sum(os.times()[:4])
        data = {"data.train": self.text}
        if run.corpus == "gcide":
            data = {"data.train": corpora.gcide(self.dictionary, self.root), "data.tokenizer": self.tokenizer}
        settings = data | _UNWATCHED | {"run.dir": folder}
        try:
            end = megadeep.Trainer(run.load(settings)).fit()
        except megadeep.RunError as error:  # A run that ends wrecked is a result too.
            if not (found := events(folder, "stop")) or found[-1]["reason"] != "spike":
                raise
            print(error)
            return Result(math.inf, 0, 0.0, sum(os.times()[:4]) - began)
        last = [line["loss"] or math.inf for line in logged(folder)[-25:]]
        loss = statistics.fmean(last) if end.stop_reason else end.metrics["valid_loss"] or math.inf
        if end.stop_reason not in (None, "train.stop_after"):
            raise SystemExit(f"stopped by {end.stop_reason}; the same command goes on")
        saved = Checkpoint(end.checkpoint).manifest
        flops = 3.0 * model_flops(saved.spec) * saved.tokens
        return Result(loss, saved.parameters, flops, sum(os.times()[:4]) - began)

    def _grow_and_train(self, run: Run) -> Result:
        assert run.grown_from is not None
        (layers, step, method), folder = run.grown_from, self.root / run.key
        first = self._train(run.but({"model.layers": layers, "train.stop_after": step}), folder / "first")
        if not (folder / "grown").exists():
            source, growth = Store(folder / "first").path(step), Growth(run.settings["model.layers"])
            grow(Checkpoint(source), folder / "grown", growth._replace(method=method))
        second = self._train(run, folder / "grown")
        return second._replace(
            flops=first.flops + second.flops * (1 - step / run.settings["train.steps"]),
            cpu_seconds=first.cpu_seconds + second.cpu_seconds,
            logit_change=events(folder / "grown", "grow")[0]["logit_change"],
        )
