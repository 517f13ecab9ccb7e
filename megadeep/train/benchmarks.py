"""`train.benchmarks`: multiple-choice files, read before a run and scored at each validation."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from megadeep.config.programme import PhasePlan
from megadeep.config.whole import Config
from megadeep.data import TokenizerRecord
from megadeep.data.questions import Question, read_questions
from megadeep.data.tokenizer.loading import restore_tokenizer
from megadeep.errors import UserError, blaming
from megadeep.runtime.agreement import check_same
from megadeep.runtime.session import Session
from megadeep.text import printable
from megadeep.train.callback import Metrics
from megadeep.train.phase import Phase
from megadeep.train.scoring import fingerprint, score_checked


class Benchmarks:
    """The questions of all phases. Making one is collective, and refuses a file that any phase would."""

    def __init__(self, phases: Sequence[PhasePlan], tokenizer: TokenizerRecord, session: Session) -> None:
        self._session, self._tokenizer = session, tokenizer
        self._files: dict[str, list[Question]] = {}
        self._notices: dict[str, None] = {}
        for config in (phase.config for phase in phases):
            for name, path in config.train.benchmarks.items():
                with blaming(f"train.benchmarks.{name}"):
                    session.world.together(partial(self._check, path, config), alike=True)
        if self._files:
            contents = {f"the content of {path}": _fingerprint(each) for path, each in self._files.items()}
            check_same(contents, session.world, session.hosts)

    @property
    def notices(self) -> list[str]:
        """What to warn of before training."""
        return list(map(printable, self._notices))

    def accuracies(self, phase: Phase) -> Metrics:
        """Returns `benchmark/NAME` for each of the phase's files. It is collective."""
        named = phase.config.train.benchmarks.items()
        return {f"benchmark/{name}": self._accuracy(self._files[path], phase) for name, path in named}

    def _accuracy(self, questions: list[Question], phase: Phase) -> float:
        """The share of questions whose answer is the likeliest choice. A tie goes to the first."""
        most = phase.config.data.seq_len + 1
        sequences = [choice.ids[-most:] for question in questions for choice in question.choices]
        scores, right = iter(score_checked(phase, self._session, sequences)), 0
        for choices, answer in questions:
            sums = [next(scores).numpy()[-choice.scored :].sum(dtype=np.float64) for choice in choices]
            if np.isnan(sums).any():
                return math.nan
            right += int(np.argmax(sums)) == answer
        return right / len(questions)

    def _check(self, path: str, config: Config) -> None:
        if config.model.arch != "decoder":
            raise UserError(f"only a decoder can score a choice, and model.arch is {config.model.arch}")
        if path not in self._files:
            if (tokenizer := restore_tokenizer(self._tokenizer)) is None:
                raise UserError("the questions are text, but the tokenizer is unknown; set data.tokenizer")
            self._files[path] = read_questions(path, tokenizer)
            self._session.progressed()
        questions, length = self._files[path], config.data.seq_len
        for number, question in enumerate(questions, 1):
            if (longest := max(choice.scored for choice in question.choices)) > length:
                raise UserError(
                    f"{path}, question {number}: a choice has {longest:,} tokens, which is more than "
                    f"data.seq_len={length}"
                )
        if cut := sum(any(len(choice.ids) > length + 1 for choice in each.choices) for each in questions):
            notice = f"{cut:,} of the {len(questions):,} questions in {path} do not fit data.seq_len={length}"
            self._notices[f"{notice}, and lose the start of their context"] = None


def _fingerprint(questions: list[Question]) -> int:
    answers = np.array([question.answer for question in questions])
    return fingerprint([answers, *(choice.ids for question in questions for choice in question.choices)])
