"""Turns an input's cells into the values of request fields, and into metadata that JSON can hold."""

import base64
import datetime
import decimal
import functools
import json
import math
import re
from typing import Any

import attrs
from msgspec import inspect

from omnirun.errors import RequestError
from omnirun.request.request import Request

_FIELDS = attrs.fields_dict(Request)
_EXACT_TEXT = "id", "text", "ref_text", "instructions", "regex", "stop"
# Each of these takes either a string, or JSON that starts with the given character.
_TEXT_OR_JSON = {"stop": "[", "audio": "[", "tool_choice": "{", "json_schema": "{"}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
# A column of whole numbers that has gaps is often saved as 5.0. Three zeros are refused, since 5.000 may be 5000.
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,30})([.,]00?)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # 1,500 may be 1.5 or 1500.
_SCALARS = inspect.BoolType, inspect.IntType, inspect.FloatType


class FormulaError(str):
    """What a spreadsheet shows for a formula that failed, such as #N/A."""


def json_value(field: str, value: Any) -> Any:
    """The value that JSON gives to a field. Only a number or a boolean may come in another type, such as "0.7"."""
    if field in ("mtp", "talker") and isinstance(value, dict):
        return {name: _json_scalar(name, setting) for name, setting in value.items()}
    return _json_scalar(field, value)


def _json_scalar(field: str, value: Any) -> Any:
    is_scalar = field in _FIELDS and _kind(field) in _SCALARS
    if (is_scalar and isinstance(value, str | float)) or (field == "id" and isinstance(value, float)):
        return field_value(field, value)
    return value


def field_value(field: str, cell: Any) -> Any:
    """The value that a cell gives to a field, or None if the cell is empty. Raises RequestError."""
    if not isinstance(cell, str):
        return _from_typed(field, cell)
    if isinstance(cell, FormulaError):
        raise RequestError(f"{field} is {cell}. Correct the cell's formula.")
    text = cell if field in _EXACT_TEXT else cell.strip()
    if not text:
        return None
    if field in _TEXT_OR_JSON:
        return _from_json(field, text) if text.startswith(_TEXT_OR_JSON[field]) else text
    kind = _kind(field)
    if kind in (inspect.StrType, inspect.LiteralType):
        return text
    if kind in _SCALARS and text.lower() == "nan":  # NumPy writes a gap so.
        return None
    if kind is inspect.BoolType:
        if text.lower() not in _BOOLEANS:
            raise RequestError(f"{field} is {text[:100]!r}. Write true or false.")
        return _BOOLEANS[text.lower()]
    if kind is inspect.IntType:
        match = _WHOLE_NUMBER.fullmatch(text)
        if not match:
            raise RequestError(f"{field} is {text[:100]!r}. Write a whole number in digits alone, such as 1000.")
        return int(match[1])
    if kind is inspect.FloatType:
        try:
            return float(text if _THOUSANDS.fullmatch(text) else text.replace(",", "."))
        except ValueError:
            raise RequestError(f"{field} is {text[:100]!r}. Write a number with a point, such as 0.7.") from None
    return _from_json(field, text)


def metadata_value(cell: Any) -> Any:
    """The cell in the types that JSON has."""
    match cell:
        case str():
            return str(cell)
        case int() | None:
            return cell
        case float() if math.isnan(cell):
            return None
        case float():
            return cell if math.isfinite(cell) else str(cell)
        case dict():
            return {str(metadata_value(key)): metadata_value(value) for key, value in cell.items()}
        case list() | tuple():
            return [metadata_value(value) for value in cell]
        case bytes():
            return base64.b64encode(cell).decode()
        case datetime.date() | datetime.time():
            return cell.isoformat()
        case datetime.timedelta():
            return cell.total_seconds()
    return str(cell)


def _from_json(field: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f'{field} is not valid JSON ({error}). Write it as in [1, 2] or ["a"].') from None


def _from_typed(field: str, cell: Any) -> Any:
    """Parquet's cells have types already, but whole numbers with gaps are often stored as floats, with NaN."""
    if isinstance(cell, float | decimal.Decimal):
        number = float(cell)
        if math.isnan(number):
            return None
        is_whole = (field == "id" or _kind(field) is inspect.IntType) and number.is_integer() and abs(number) < 2**53
        return int(number) if is_whole else number
    try:
        json.dumps(cell)
    except TypeError:
        raise RequestError(f"{field} holds bytes, a date or another value that no request field takes.") from None
    return cell


@functools.cache
def _kind(field: str) -> type[inspect.Type]:
    """The type of a field, as msgspec describes it."""
    if field in ("text_file", "ref_audio"):
        return inspect.StrType
    info = inspect.type_info(_FIELDS[field].type)
    if isinstance(info, inspect.UnionType):
        info = info.types[0]
    if isinstance(info, inspect.LiteralType) and isinstance(info.values[0], int):  # A choice of numbers.
        return inspect.IntType
    return type(info)
