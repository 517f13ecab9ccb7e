"""A user's own callbacks, in a module that ranks can import."""

import json
import os

import torch

import megadeep


class Counter(megadeep.Callback):
    def __init__(self):
        self.steps = []

    def on_step(self, trainer, metrics):
        self.steps.append(metrics["step"])
        metrics["counted"] = torch.tensor(len(self.steps))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Diary(megadeep.Callback):
    """Writes each call down, a file for each rank."""

    def note(self, trainer, *entry):
        with open(f"{trainer.config.run.dir}/diary-{trainer.rank}", "a") as file:
            print(json.dumps(entry), file=file)

    def on_start(self, trainer):
        self.note(trainer, "start", trainer.step)

    def on_step(self, trainer, metrics):
        self.note(trainer, "step", metrics)

    def on_eval(self, trainer, metrics):
        self.note(trainer, "eval", metrics["valid_loss"])

    def on_save(self, trainer, checkpoint):
        self.note(trainer, "save", checkpoint.name, (checkpoint / "manifest.json").exists())

    def on_end(self, trainer):
        self.note(trainer, "end", trainer.step)


class At(megadeep.Callback):
    """Does something on one rank, after one step."""

    def __init__(self, step, action, rank=0):
        self.place, self.action = (step, rank), action

    def on_step(self, trainer, metrics):
        if (trainer.step, trainer.rank) == self.place:
            self.action(trainer)


def divide_by_zero(trainer):
    return 1 / 0


def greet(trainer):
    print("hello from a callback")


class Chatty(megadeep.Callback):
    def on_start(self, trainer):
        greet(trainer)
        os.write(1, b"a library's chatter\n")


class SavesAgain(megadeep.Callback):
    def on_save(self, trainer, checkpoint):
        if trainer.rank == 0:
            trainer.save()
