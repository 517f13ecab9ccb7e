"""Finds Megatron-LM's program, its flags and the number of ranks in a script's commands."""

import math
import os
import re
from itertools import pairwise
from typing import NamedTuple

from megadeep.errors import UserError
from megadeep.migrate.megatron.flags import is_flag, is_known
from megadeep.migrate.shell.script import Script
from megadeep.migrate.translation import Translation
from megadeep.migrate.unknown import masked

# The options whose product is the number of ranks: torchrun's, deepspeed's and mpirun's.
_LAUNCHERS = (("--nproc-per-node", "--nnodes"), ("--num-gpus", "--num-nodes"), ("-np", ""))


class Command(NamedTuple):
    program: str  # such as pretrain_gpt.py, or empty
    flags: list[str]
    ranks: int | None = None


def split(words: list[str]) -> Command:
    """Splits a command into its launcher, its program and that program's flags."""
    first = next(
        (at for at, word in enumerate(words) if re.match("--(num.layers|hidden.size)", word)), len(words)
    )
    programs = [at for at, word in enumerate(words[:first]) if word.endswith(".py") and not is_flag(word)]
    if programs:
        at = next((at for at in programs if "pretrain" in os.path.basename(words[at])), programs[-1])
        return Command(os.path.basename(words[at]), words[at + 1 :], _ranks(words[:at]))
    # The program is then the last word before the first known flag that is no option's value.
    first = next((at for at, word in enumerate(words) if is_flag(word) and is_known(word)), len(words))
    takes_value = [False, *(is_flag(word) and "=" not in word for word in words)]
    at = max((at for at in range(first) if not (is_flag(words[at]) or takes_value[at])), default=-1)
    return Command("", words[at + 1 :], _ranks(words[: at + 1]))


def training_command(script: Script, names: str, result: Translation) -> Command:
    """The script's one training command. A file that holds only flags is such a command."""
    for source in script.unread:
        result.remark(source, "it cannot be read here, so whatever it sets is unset")
    if script.assumed:
        result.remark(
            ", ".join(dict.fromkeys(script.assumed)), "not set, so the script's conditions saw no value"
        )
    if not script.commands:
        if not script.loose:
            raise UserError(
                f"found no command with Megatron-LM's --num-layers or --hidden-size in {names}. Give the "
                "script that holds it, or set its variables with --var NAME=VALUE, or give the flags after "
                "--. If the program is not Megatron-LM, as with Hugging Face's Trainer, give only its "
                "ds_config.json, with --base CONFIG"
            )
        return Command("", [word for _, words in script.loose for word in words])
    for place, words in script.loose:
        result.remark(
            place, f"no \\ joins {masked(words[0])} to the command, so Megatron-LM never got that line"
        )
    commands = [split(words) for _, words in script.commands]
    if any(each[:2] != commands[0][:2] for each in commands):
        places = "; ".join(dict.fromkeys(place for place, _ in script.commands))
        raise UserError(
            f"the script has {len(commands)} training commands, with different flags ({places}). Choose one "
            "with --var NAME=VALUE, or migrate a copy that has only one"
        )
    return commands[0] if len({each.ranks for each in commands}) == 1 else commands[0]._replace(ranks=None)


def _ranks(launcher: list[str]) -> int | None:
    words = [part for word in launcher for part in word.replace("_", "-").split("=", 1)]
    options, has_hostfile = dict(pairwise(words)), "--hostfile" in words or "-H" in words
    for per_node, nodes in _LAUNCHERS:
        # A hostfile decides the nodes, unless an option does.
        counts = options.get(per_node, ""), options.get(nodes, "" if nodes and has_hostfile else "1")
        if all(re.fullmatch(r"[1-9]\d{0,6}", count) for count in counts):
            return math.prod(map(int, counts))
    return None
