"""Where a job's items come from: an input file, a pipe, or the command line."""

import itertools
import logging
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from omnirun.errors import ConfigError
from omnirun.jobs.inputs.items import BAD_ID, InputFile, Item
from omnirun.jobs.job import Job
from omnirun.request.request import PROMPT_FIELDS, Request, given_fields
from omnirun.system import files

logger = logging.getLogger(__name__)

_DEFAULT_QUESTION = "Why is the sky blue?"
_DEFAULT_SENTENCE = "This machine turns written words into speech."


@attrs.define(kw_only=True)
class Source:
    """A job's items. Those of a pipe can be iterated only once, unless they have been saved."""

    items: Iterable[Item]
    count: int | None  # None for a pipe.
    path: str | Path | None  # The input file or the text file, after which a default folder is named.
    sha256: str | None = None  # An input file's.
    single: Item | None = None  # The one item, if the command line describes it.
    single_request: Request | None = None  # Its request, with every `request.*` key as a field of its own.

    @property
    def is_pipe(self) -> bool:
        return self.count is None

    @property
    def can_reread(self) -> bool:
        return not self.is_pipe or isinstance(self.items, SavedItems)

    def read_ahead(self) -> None:
        """Read a pipe of JSON Lines to its end, since its last item may read a file that its first would replace.

        A pipe of plain text names no files, so it is still read lazily.
        """
        rest = iter(self.items)
        first = next(rest)
        self.items = itertools.chain([first], rest)
        text = first.request.text if isinstance(first.request, Request) else None
        is_plain_text = isinstance(text, str) and len(text) == first.characters
        if is_plain_text:
            return
        logger.info("Reading all of standard input first, since its lines may name files in the output folder.")
        self.items = SavedItems(self.items)


class SavedItems:
    """Keeps a pipe's items in a temporary file, so that they can be iterated more than once."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = 0
        for item in items:
            self.add(item)

    def add(self, item: Item) -> Item:
        """Keep one more item, before the first iteration. Returns it, so that items can be kept as they pass."""
        pickle.dump(item, self._file)
        self._count += 1
        return item

    def __iter__(self) -> Iterator[Item]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)


def read_source(job: Job) -> Source:
    """The job's input file, or else the one item that its command line describes."""
    prompts = {name: value for name, value in given_fields(job.request).items() if name in PROMPT_FIELDS}
    given = [key for key in ("text", "input") if job.tree[key] is not None]
    given += [f"request.{name}" for name in prompts]
    if len(given) > 1:
        raise ConfigError(f"{' and '.join(given)} each give a prompt. Keep one.")
    if job.files.input is not None:
        if job.request.id is not None:
            raise ConfigError("request.id would give every request one id. Put an id in each line of a .jsonl file.")
        file = InputFile(
            job.files.input,
            job.input_columns,
            job.files.input_quoted,
            file_format=job.files.input_format,
            encoding=job.files.input_encoding,
            speaks=job.speaks,
        )
        return Source(items=file, count=file.count, path=file.path, sha256=file.sha256)
    if job.input_columns.named:
        raise ConfigError("input_columns names the columns of an input file. Add input=FILE, or remove it.")
    if not prompts:
        if job.files.text is not None:
            prompts = {"text": job.files.text}
        elif job.request.audio is None:
            prompts = {"text": _DEFAULT_SENTENCE if job.speaks and not job.engine.talker else _DEFAULT_QUESTION}
    request_id = "0" if job.request.id is None else job.request.id
    if not files.can_name_a_file(request_id):
        raise ConfigError(f"request.id: {BAD_ID}")
    item = Item(0, None, request_id, Request(**prompts))
    text_file = job.request.text_file
    path = str(text_file) if text_file else None
    return Source(items=[item], count=1, path=path, single=item, single_request=attrs.evolve(job.request, **prompts))
