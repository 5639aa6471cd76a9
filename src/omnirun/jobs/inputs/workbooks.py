"""Reads a sheet of an Excel or OpenDocument workbook as the CSV file that it could be saved as."""

import datetime
import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

from omnirun.errors import ConfigError
from omnirun.jobs.inputs.cells import FormulaError
from omnirun.jobs.inputs.columns import InputColumns
from omnirun.jobs.inputs.tables import Cells, Grid, find_header

Merge = tuple[tuple[int, int], tuple[int, int]]  # The row and column of a merged cell's first and last corner, from 0.

_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class Workbook(Grid):
    """The one visible sheet that has a column for the prompt. It is held in memory."""

    unit = "row"

    def __init__(self, path: Path, columns: InputColumns) -> None:
        sheets = _visible_sheets(path)
        if not sheets:
            raise ConfigError(f"input '{path}' is empty. Write a header, and one request in each row.")
        headers = {name: find_header(rows, columns) for name, rows in sheets.items()}
        usable = [name for name, header in headers.items() if header.has_prompt]
        if len(usable) > 1:
            raise ConfigError(f"input '{path}' has requests on the sheets {usable}. Hide or remove all but one.")
        name, *_ = usable or sheets
        self._rows = sheets[name][len(headers[name].titles) :]
        super().__init__(str(path), headers[name].titles, self._rows[0][1])

    def _body(self) -> Iterator[Cells]:
        return iter(self._rows[1:])


def _visible_sheets(path: Path) -> dict[str, list[Cells]]:
    """The rows that are not blank, of each visible sheet that has any."""
    import python_calamine as calamine

    sheets = {}
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            for about in book.sheets_metadata:
                if about.typ == calamine.SheetTypeEnum.WorkSheet and about.visible == calamine.SheetVisibleEnum.Visible:
                    sheets[about.name] = _filled_rows(file, book, about.name)
    except (calamine.CalamineError, OSError, ValueError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise ConfigError(f"input '{path}' cannot be read as a workbook ({error}). Save it as .xlsx or .csv.") from None
    return {name: rows for name, rows in sheets.items() if rows}


def _filled_rows(file: BinaryIO, book: Any, name: str) -> list[Cells]:
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        merged = list(_ods_merges(file, name))
    rows = [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
    filled = [(number, cells) for number, cells in enumerate(rows, start=1) if any(map(str.strip, cells))]
    # A cell that is merged across rows applies to each of them, but only the first holds its value.
    for (top, column), (bottom, _) in merged:
        for cells in rows[top + 1 : bottom + 1]:
            if column < len(cells):
                cells[column] = rows[top][column]
    _, left = sheet.start or (0, 0)
    return [(number, cells[left:]) for number, cells in filled]


def _ods_merges(file: BinaryIO, sheet_name: str) -> Iterator[Merge]:
    """The cells of an OpenDocument sheet that are merged across rows, which calamine does not report."""
    with zipfile.ZipFile(file) as archive:
        content = archive.read("content.xml")
    if not re.search(rb"number-rows-spanned=.(?!1\b)", content):  # Most workbooks have none, and parsing is slow.
        return
    row = 0
    is_in_sheet = False
    for event, element in ElementTree.iterparse(io.BytesIO(content), ("start", "end")):
        if event == "start" and element.tag == f"{_ODS}table":
            is_in_sheet = element.get(f"{_ODS}name") == sheet_name
        if event != "end" or element.tag != f"{_ODS}table-row":
            continue
        if is_in_sheet:
            column = 0
            for cell in element:
                height = int(cell.get(f"{_ODS}number-rows-spanned", 1))
                if height > 1:
                    yield (row, column), (row + height - 1, column)
                column += int(cell.get(f"{_ODS}number-columns-repeated", 1))
            row += int(element.get(f"{_ODS}number-rows-repeated", 1))
        element.clear()


def _text(cell: Any) -> str:
    match cell:
        case str():
            return cell
        case bool():
            return str(cell).upper()
        case float():
            return f"{cell:.15g}"  # A spreadsheet shows 15 digits, and no point after a whole number.
        case int() | datetime.date() | datetime.time() | datetime.timedelta():
            return str(cell)
    return FormulaError(cell.value)
