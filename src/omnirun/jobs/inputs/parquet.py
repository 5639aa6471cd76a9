"""Reads Parquet files, a row at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omnirun.errors import ConfigError
from omnirun.jobs.inputs.sources import Row
from omnirun.jobs.inputs.tables import Table

_BATCH = 256
_BUFFER = 2**16
# The engine skips a null among the own keys of these. It stays, because it counts in the digest of a stored result.
_FIELDS_THAT_SKIP_NULLS = ("mtp", "talker", "messages")


class ParquetTable(Table):
    """A Parquet file. It is read in small pieces, so that memory does not grow even with the size of a row group."""

    unit = "row"

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            schema = file.schema_arrow
        self.header = schema.names
        self._nested_types = {field.name: field.type for field in schema if field.type.num_fields}

    def __iter__(self) -> Iterator[Row]:
        with self._open() as file:
            batches = file.iter_batches(_BATCH, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, row in enumerate(rows, start=1):
                yield Row(number, row, len(str(row)))

    def as_written(self, field: str, column: str, value: Any) -> Any:
        if column not in self._nested_types:
            return value
        return _without_padding(value, self._nested_types[column], keeps_own_nulls=field in _FIELDS_THAT_SKIP_NULLS)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise ConfigError("reading Parquet needs pyarrow. Run: pip install 'omnirun[parquet]'") from None
        try:
            with self._path.open("rb") as file:
                yield pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise ConfigError(f"input '{self._path}' cannot be read as Parquet: {error}") from None


def _without_padding(value: Any, arrow_type: Any, *, keeps_own_nulls: bool = False) -> Any:
    """Arrow gives each object of a column every key that any of them has, with null for those that it lacked."""
    from pyarrow import types

    if isinstance(value, list) and arrow_type.num_fields and arrow_type.value_type.num_fields:
        return [_without_padding(item, arrow_type.value_type, keeps_own_nulls=keeps_own_nulls) for item in value]
    if isinstance(value, dict) and types.is_map(arrow_type):
        return {key: _without_padding(item, arrow_type.item_type) for key, item in value.items()}
    if isinstance(value, dict) and types.is_struct(arrow_type):
        written = {}
        for field in arrow_type:
            # A key that is null in every row exists only because somebody wrote that null, as in "default": null.
            if value[field.name] is not None or types.is_null(field.type) or keeps_own_nulls:
                written[field.name] = _without_padding(value[field.name], field.type)
        return written
    return value
