"""Reads Parquet files, a row at a time."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omnirun.errors import ConfigError, RequestError
from omnirun.jobs.inputs.sources import Row, Source

_BATCH = 256
_BUFFER = 2**16
# The engine skips a null among the own keys of these. It stays, because it counts in the digest of a stored result.
_FIELDS_THAT_SKIP_NULLS = ("mtp", "talker", "messages")


class ParquetTable(Source):
    """A Parquet file. It is read in small pieces, so that memory does not grow even with the size of a row group."""

    unit = "row"

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            schema = file.schema_arrow
        self.header = schema.names
        self._nested = {field.name: _Place(field.type) for field in schema if field.type.num_fields}
        self._surveyed: set[str] = set()

    def __iter__(self) -> Iterator[Row]:
        for number, row in enumerate(self._rows(), start=1):
            yield Row(number, row, len(str(row)))

    def as_written(self, field: str, column: str, value: Any) -> Any:
        place = self._nested.get(column)
        if place is None:
            return value
        if place.needs_survey and column not in self._surveyed:
            for row in self._rows([column]):
                place.survey(row[column])
            self._surveyed.add(column)
        try:
            return place.as_written(value, keeps_own_nulls=field in _FIELDS_THAT_SKIP_NULLS)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{column} holds a value that is not valid JSON ({error}). Correct it.") from None

    def _rows(self, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
        with self._open() as file:
            for batch in file.iter_batches(_BATCH, columns=columns, use_threads=False):
                yield from batch.to_pylist(maps_as_pydicts="strict")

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


class _Place:
    """One place in a column's nested values, such as the `function` of each tool. A list's items share its place.

    Arrow gives each object in a place the keys of all of them, in the order in which it met those keys, with null for
    the ones that the object lacked. This undoes that, as far as the file allows.
    """

    def __init__(self, arrow_type: Any) -> None:
        from pyarrow import JsonType, types

        self._is_always_null = types.is_null(arrow_type)
        while arrow_type.num_fields and not types.is_struct(arrow_type) and not types.is_map(arrow_type):
            arrow_type = arrow_type.value_type
        self._is_json = isinstance(arrow_type, JsonType)
        self._keys = {field.name: _Place(field.type) for field in arrow_type} if types.is_struct(arrow_type) else {}
        self._map_values = _Place(arrow_type.item_type) if types.is_map(arrow_type) else None
        inner = [self._map_values] if self._map_values else self._keys.values()
        # Only a key that is always null, or the order of a schema's properties, depends on the other rows.
        self.needs_survey: bool = self._is_always_null or "required" in self._keys or any(x.needs_survey for x in inner)
        # `survey` fills in these three.
        self._first_keys: set[str] | None = None  # Those of the first object here.
        self._is_mixed = False  # Whether another object here has other keys.
        self._first_owner: dict[str, frozenset[str]] = {}  # Key -> all keys of the first object that has it.

    def survey(self, value: Any) -> None:
        """Takes note of which keys the objects in one row have. It must see every row, in order."""
        if isinstance(value, list):
            for item in value:
                self.survey(item)
        elif isinstance(value, dict):
            keys = {key for key, item in value.items() if item is not None}
            if self._first_keys is None:
                self._first_keys = keys
            self._is_mixed |= keys != self._first_keys
            for key in keys:
                if self._map_values is None and key not in self._first_owner:
                    self._first_owner[key] = frozenset(keys)
                place = self._map_values or self._keys[key]
                if place.needs_survey or key == "properties":
                    place.survey(value[key])

    def as_written(self, value: Any, *, keeps_own_nulls: bool = False) -> Any:
        if value is None or not (self._keys or self._map_values or self._is_json):
            return value
        if isinstance(value, list):
            return [self.as_written(item, keeps_own_nulls=keeps_own_nulls) for item in value]
        if self._is_json:
            return json.loads(value)
        if self._map_values:
            return {key: self._map_values.as_written(item) for key, item in value.items()}
        written = {}
        for key, place in self._keys.items():
            if value[key] is not None:
                written[key] = place.as_written(value[key])
            elif keeps_own_nulls or (place._is_always_null and self._wrote_null(value)):
                written[key] = None
        if "required" in written:
            self._order_properties(written)
        return written

    def _wrote_null(self, value: dict[str, Any]) -> bool:
        """Whether this object has a key that is null in every row, as in "default": null. At least one object does.

        Objects that are alike are taken to have it all. Among others, it belongs to one that would be empty without it,
        and to a schema that allows null.
        """
        if not self._is_mixed or all(item is None for item in value.values()):
            return True
        return "'null'" in str([value.get("type"), value.get("anyOf")])

    def _order_properties(self, schema: dict[str, Any]) -> None:
        """A model writes a schema's properties in their order. Where the file has lost it, `required` still has it."""
        properties = schema.get("properties")
        required = schema["required"]
        if not isinstance(properties, dict) or not isinstance(required, list):
            return
        first_owners = {self._keys["properties"]._first_owner.get(name) for name in properties}
        if len(first_owners - {None}) > 1:  # Arrow met these names in different rows.
            names = sorted(properties, key=lambda name: required.index(name) if name in required else len(required))
            schema["properties"] = {name: properties[name] for name in names}
