"""What the commands share in printing."""

import json

import click

from .._base.text import counted as counted
from .._base.text import printable
from .._base.text import size as size

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(line: str = "") -> None:
    click.echo(printable(line))


def note(line: str) -> None:
    click.echo(printable(line), err=True)


def say_json(report: object, indent: int | None = 2) -> None:
    click.echo(json.dumps(report, indent=indent))


def say_table(rows: list[list[str]], indent: str = "") -> None:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        click.echo(indent + "  ".join(cells).rstrip())
