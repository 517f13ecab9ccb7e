"""Input files to a stream of jobs for the tokenizer, with an account of the records that were bad."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from megadeep.data.inputs import InputFile
from megadeep.data.jobs import Job, PartCutter, Retraction, gather
from megadeep.data.records import MAX_RECORD_BYTES, BadRecord, records, text_parts
from megadeep.data.tokenizer import Tokenizer
from megadeep.errors import UserError

_BAD_RECORDS_NAMED = 5


@dataclass(frozen=True)
class ReadOptions:
    key: str = "text"
    encoding: str | None = None
    skip_bad: bool = False


class DocumentReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        options: ReadOptions,
        on_position: Callable[[int], None] = lambda position: None,
    ) -> None:
        """`on_position` hears how many bytes of all the files are read."""
        self._tokenizer = tokenizer
        self._options = options
        self._on_position = on_position
        self._bytes_before_file = 0
        self.bad_records = 0
        self.first_bad_records: list[str] = []

    def jobs(self, files: Sequence[InputFile]) -> Iterator[Job]:
        return gather(item for file in files for item in self._read(file))

    def _read(self, file: InputFile) -> Iterator[str | Job]:
        if file.format == "text":
            yield from self._read_text(file.path)
        else:
            for record in records(file, self._options.key, self._options.encoding, self._report_position):
                if isinstance(record, str):
                    yield record
                else:
                    self._refuse_or_count(record)
        self._bytes_before_file += file.size

    def _read_text(self, path: str) -> Iterator[str | Job]:
        cutter = PartCutter(self._tokenizer)
        for text in text_parts(path, self._options.encoding, self._report_position):
            if len(cutter.uncut) > MAX_RECORD_BYTES:
                text = BadRecord(path, f"no boundary between tokens in {MAX_RECORD_BYTES:,} characters")
            if isinstance(text, BadRecord):
                self._refuse_or_count(text)
                yield Retraction()
                return
            if part := cutter.add(text):
                yield part
        yield cutter.finish()

    def _refuse_or_count(self, record: BadRecord) -> None:
        if not self._options.skip_bad:
            raise UserError(str(record))
        self.bad_records += 1
        if len(self.first_bad_records) < _BAD_RECORDS_NAMED:
            self.first_bad_records.append(str(record))

    def _report_position(self, position: int) -> None:
        self._on_position(self._bytes_before_file + position)
