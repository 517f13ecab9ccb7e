"""Text, JSONL and Parquet to a .bin/.idx pair."""

import tempfile
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from megadeep.data.indexed.files import DatasetFiles
from megadeep.data.indexed.meta import Meta
from megadeep.data.indexed.reader import IndexedDataset
from megadeep.data.indexed.scanning import probed_fingerprint
from megadeep.data.indexed.staging import check_destination, staged
from megadeep.data.indexed.writer import IndexedWriter
from megadeep.data.text.files import InputFiles
from megadeep.data.text.jobs import Encoded, Job
from megadeep.data.text.reading import DocumentReader, ReadOptions
from megadeep.data.tokenizer.core import OLD_LIBRARY, Tokenizer
from megadeep.errors import UserError

_JOBS_AHEAD_PER_WORKER = 2


@dataclass(frozen=True)
class Prepared:
    sentence_pairs: bool
    """If true, each pair counts as one document."""
    documents: int
    tokens: int
    dtype: np.dtype
    empty_documents: int
    special_tokens: Counter[str]
    """How often each special token was spelt out in the text, and became its id."""
    bad_records: int
    first_bad_records: list[str]
    remarks: list[str]


def prepare(
    inputs: InputFiles,
    out: DatasetFiles,
    tokenizer: Tokenizer,
    options: ReadOptions,
    *,
    workers: int = 1,
    overwrite: bool = False,
    on_position: Callable[[int], None] = lambda position: None,
) -> Prepared:
    """Tokenises `inputs` into the dataset `out`. The result does not depend on `workers`.

    `on_position` is called with the number of input bytes read so far.
    """
    check_destination(out, [file.path for file in inputs.files], overwrite=overwrite)
    if tokenizer.record.end_id is None:
        raise UserError(f"the tokenizer {tokenizer.record.name} has no usual end token; give --end-token")
    reader = DocumentReader(tokenizer, options, on_position)
    jobs, dtype = reader.jobs(inputs), reader.dtype
    empty_documents, special_tokens = 0, Counter[str]()

    with staged(out, overwrite=overwrite) as drafts:
        with (
            open(drafts.bin, "wb") as bin_file,
            open(drafts.idx, "wb") as idx_file,
            tempfile.TemporaryFile(dir=Path(drafts.bin).parent) as scratch_file,
            closing(_encode_in_order(jobs, reader.tokenizer, dtype, workers)) as results,
        ):
            writer = IndexedWriter(bin_file, scratch_file, dtype, sequences_per_document=len(options.keys))
            for encoded in results:
                writer.add(encoded.tokens, encoded.ends)
                empty_documents += encoded.empty_documents
                special_tokens += encoded.special_tokens
            if not writer.documents:
                raise _no_documents(inputs, reader, options)
            writer.write_index(idx_file)
        _write_record(drafts, writer, tokenizer, options, inputs, reader.has_chats)
    return Prepared(
        options.pairs,
        writer.documents,
        writer.tokens,
        dtype,
        empty_documents,
        special_tokens,
        reader.bad_records,
        reader.first_bad_records,
        reader.remarks,
    )


def _encode_in_order(
    jobs: Iterable[Job], tokenizer: Tokenizer, dtype: np.dtype, workers: int
) -> Generator[Encoded, None, None]:
    """Runs a few jobs at a time in threads, which suffice because the tokenizer releases the GIL."""
    in_flight: deque[Future[Encoded]] = deque()
    with _one_thread_per_call(), ThreadPoolExecutor(workers, thread_name_prefix="megadeep-prepare") as pool:
        for job in jobs:
            in_flight.append(pool.submit(job.encode, tokenizer, dtype))
            if len(in_flight) > _JOBS_AHEAD_PER_WORKER * workers:
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()


@contextmanager
def _one_thread_per_call() -> Iterator[None]:
    """Keeps the `tokenizers` library from spreading each worker's job over every core."""
    if OLD_LIBRARY:  # It has no such setting.
        yield
        return
    before = tokenizers.get_max_threads()
    tokenizers.set_max_threads(1)
    try:
        yield
    finally:
        tokenizers.set_max_threads(before)


def _no_documents(inputs: InputFiles, reader: DocumentReader, options: ReadOptions) -> UserError:
    others = len(inputs.files) - 1
    where = inputs.files[0].path + (f" and the other {others:,} input files" if others else "")
    if reader.bad_records:
        return UserError(
            f"no record in {where} is usable; the first bad one is {reader.first_bad_records[0]}"
        )
    wanted = "pair with text on both sides" if options.pairs else "text"
    return UserError(f"the input is empty: there is no {wanted} in {where}")


def _write_record(
    files: DatasetFiles,
    writer: IndexedWriter,
    tokenizer: Tokenizer,
    options: ReadOptions,
    inputs: InputFiles,
    has_chats: bool,
) -> None:
    meta = Meta(
        version=2 if options.examples else 1,
        tokenizer=tokenizer.record,
        examples=options.examples,
        chats=has_chats,
        sentence_pairs=options.pairs,
        documents=writer.documents,
        tokens=writer.tokens,
        probed_fingerprint=probed_fingerprint(IndexedDataset(files).tokens),
        checksum=writer.checksum,
        origins=sorted(inputs.origins),
    )
    Path(files.meta).write_text(meta.to_text(), encoding="utf-8")
    if (definition := tokenizer.standalone_definition()) is not None:
        Path(files.tokenizer).write_text(definition, encoding="utf-8")
