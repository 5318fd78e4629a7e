"""`steadyfs run` as click knows it, for its help and for mistakes in its options."""

import click

from . import launch

_EXAMPLES = """\b
Examples:
  steadyfs run --root /data -- python train.py
  steadyfs run --root /data --root /labels -- torchrun --nproc-per-node 8 train.py
  steadyfs run --root /data --reader mylib.load_scan -- python train.py
"""


@click.command(epilog=_EXAMPLES, context_settings={"allow_interspersed_args": False})
@click.option(
    "--root", "roots", metavar="FOLDER", multiple=True, help="Default: the folders under mounts in the config."
)
@click.option(
    "--reader", "readers", metavar="MODULE.FUNCTION", multiple=True, help="A function that opens files in native code."
)
@click.option("--keep-pixels", is_flag=True, help="Cache decoded images too, as keep_pixels = true does.")
@click.option("--quiet", is_flag=True, help="Leave out the last line, which counts the reads.")
@click.argument("command", nargs=-1, required=True)
def run(
    roots: tuple[str, ...], readers: tuple[str, ...], keep_pixels: bool, quiet: bool, command: tuple[str, ...]
) -> int:
    """Run a Python program, unedited, with its reads below the roots going through steadyfs."""
    return launch.launch(launch.Request(list(command), list(roots), list(readers), quiet, keep_pixels))
