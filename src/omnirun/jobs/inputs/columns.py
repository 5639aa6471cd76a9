"""Decides which columns of an input are request fields, and which are carried along as metadata."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Self

import attrs

from omnirun.errors import ConfigError
from omnirun.jobs.inputs.aliases import ALIASES, EVERYDAY_ALIASES
from omnirun.request.request import PROMPT_FIELDS, Request
from omnirun.system.checking import unknown

_FIELDS = tuple(attrs.fields_dict(Request))
# These are close to a field's name, but are far more often a data set's own column than a slip.
_EVERYDAY_NAMES = {"expert", "invoice", "logits", "min", "ntokens", "report", "tokens", "tool", "top"}
_EVERYDAY_NAMES |= {"samplingrate", "spend", "subtitle", "fileencoding", "textencoding"}
# In a table these usually describe a recording, so they are request fields only if `input_columns` says so.
_DESCRIPTIVE_FIELDS = ("speed", "sample_rate")
# OpenAI's API takes no higher temperature. Above it, a model stays coherent only if its unlikely tokens are cut off.
_MAX_PLAIN_TEMPERATURE = 2
_CUTOFF_FIELDS = ("top_k", "top_p", "min_p")


@attrs.frozen
class Layout:
    """What each column of a table, or each key of a JSON object, is used for."""

    fields: dict[str, str]  # Request field -> the column that gives it.
    metadata: list[str]
    near_miss: str | None  # The message for a column whose name seems to be a misspelled field.
    unused_fields: dict[str, str]  # Request field -> the table's column that is named like it, but is metadata.
    aliases: list[str]  # The metadata columns whose names the server takes for request fields.

    @property
    def has_prompt(self) -> bool:
        return not self.fields.keys().isdisjoint((*PROMPT_FIELDS, "audio"))


@attrs.frozen
class InputColumns:
    """The `input_columns` keys."""

    fields: dict[str, str] = attrs.Factory(dict)  # Request field -> the column that gives it.
    metadata: tuple[str, ...] = ()  # Columns that are carried along, whatever their names are.

    @classmethod
    def from_config(cls, config: object) -> Self:
        if not isinstance(config, Mapping):
            raise ConfigError("input_columns is a group of keys. Set one of them, as in input_columns.text=question.")
        given = {key: value for key, value in config.items() if value is not None}
        metadata = given.pop("metadata", [])
        if not isinstance(metadata, list):  # The command line gives a list as literal text.
            metadata = str(metadata).removeprefix("[").removesuffix("]").split(",")
        for field, column in given.items():
            if field not in _FIELDS:
                raise ConfigError(unknown("key", field, (*_FIELDS, "metadata"), "input_columns."))
            if type(column) not in (str, int):
                raise ConfigError(f"input_columns.{field} must be the name of one column.")
        fields = {field: str(column) for field, column in given.items()}
        names = [str(name).strip() for name in metadata]
        return cls(fields, tuple(filter(None, names)))

    @property
    def named(self) -> set[str]:
        return {*self.fields.values(), *self.metadata}

    def layout(self, columns: Collection[str], *, is_table: bool, any_case: bool) -> Layout:
        """With `any_case`, a heading such as "Max Tokens" is the field's name too."""
        named = self.named
        fields = {field: column for field, column in self.fields.items() if column in columns}
        metadata = []
        near_miss = None
        descriptive = _DESCRIPTIVE_FIELDS if is_table else ()
        unused_fields = {}
        aliases = []
        for column in columns:
            if column in named:
                if column in self.metadata:
                    metadata.append(column)
                continue
            respelled = column.lower().replace(" ", "_")
            field = respelled if any_case and respelled not in columns else column
            if field in _FIELDS and field not in self.fields and field not in fields and field not in descriptive:
                fields[field] = column
                continue
            metadata.append(column)
            if is_table and respelled == "speaker" and "voice" not in fields and "voice" not in columns:
                unused_fields["voice"] = column
            if column in ALIASES:
                if not (is_table and column in EVERYDAY_ALIASES):
                    aliases.append(column)
                continue
            meant = None if field in self.fields else _nearest_field(column)
            if meant is None or meant in self.fields:
                continue
            if meant in descriptive:
                unused_fields[meant] = column
            else:
                near_miss = f"unknown request field {column!r}. Did you mean '{meant}'? {metadata_hint(column)}"
        aliases.sort()  # So the order of a row's keys decides nothing, and `references` comes before `speaker`.
        return Layout(fields, metadata, near_miss, unused_fields, aliases)

    def doubtful_temperature(self, layout: Layout, temperature: object) -> str | None:
        """The reason to refuse a temperature that is more likely the weather's than the sampler's."""
        if "temperature" in self.fields or not layout.fields.keys().isdisjoint(_CUTOFF_FIELDS):
            return None
        if not isinstance(temperature, int | float) or 0 <= temperature <= _MAX_PLAIN_TEMPERATURE:
            return None
        column = layout.fields.get("temperature")
        if column is None:
            return None
        return (
            f"{column} is {temperature}, and a sampling temperature is normally from 0 to {_MAX_PLAIN_TEMPERATURE}. "
            f"{metadata_hint(column)} To sample with it, add input_columns.temperature={column}."
        )


def metadata_hint(column: str) -> str:
    return f"If {column!r} is only data to carry along, add input_columns.metadata={column}."


def _nearest_field(column: str) -> str | None:
    """The field of which the column's name is probably a misspelling."""
    name = re.sub(r"[\W_]", "", column[:100].lower())
    if name in _EVERYDAY_NAMES:
        return None
    candidates = {}
    for field in _FIELDS:
        letters = field.replace("_", "")
        is_shuffled = name[:1] == letters[0] and sorted(name) == sorted(letters)
        if is_shuffled:
            return field
        # Names such as idx, text_en and text2 are columns in their own right.
        is_derived = re.fullmatch(rf"{field}([_ ].+|\d+)", column, re.I)
        if len(field) > 3 and not is_derived:
            candidates[letters] = field
    nearest = difflib.get_close_matches(name, candidates, n=1, cutoff=0.8)
    return candidates[nearest[0]] if nearest else None
