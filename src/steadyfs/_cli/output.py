"""What the commands share in printing."""

import json

import click

from .._base.text import printable
from .._base.text import size as size

OK = 0
FAILED = 1
USAGE = 2
INTERRUPTED = 130
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(line: str = "") -> None:
    click.echo(printable(line))


def note(line: str) -> None:
    click.echo(printable(line), err=True)


def say_json(report: object, indent: int | None = 2) -> None:
    click.echo(json.dumps(report, indent=indent))


def counted(number: float, singular: str, plural: str | None = None) -> str:
    """As in "1 file" and "1,200 files". `plural` is for a noun that does not just add an s."""
    whole = round(number)
    noun = singular if whole == 1 else plural or f"{singular}s"
    return f"{whole:,} {noun}"


def say_table(rows: list[list[str]], indent: str = "") -> None:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        click.echo(indent + "  ".join(cells).rstrip())
