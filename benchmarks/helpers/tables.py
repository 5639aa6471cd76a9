"""Prints Markdown tables, which is how every report gives its figures."""

from collections.abc import Iterable, Sequence


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Each row is printed as soon as it has been measured. A blank line follows the table."""
    _print_row(headings)
    print("|" + "---|" * len(headings))
    for row in rows:
        assert len(row) == len(headings), row
        _print_row(row)
    print()


def _print_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
