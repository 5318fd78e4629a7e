"""The command group, and one line for each mistake."""

import click

from . import cache, doctor, exit_status, output, prewarm, run, status

_EXAMPLES = """\b
Examples:
  steadyfs prewarm /data/imagenet/train
  steadyfs run --root /data -- python train.py
  steadyfs status --watch
  steadyfs doctor /data/imagenet
"""


@click.group(epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(package_name="steadyfs")
@click.pass_context
def steadyfs(context: click.Context) -> None:
    """Read from NFS and remote mounts without I/O errors, hangs or waiting."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


for _command in (prewarm.prewarm, status.status, doctor.doctor, cache.verify, cache.clear, run.run):
    steadyfs.add_command(_command)


def dispatch() -> int:
    try:
        return steadyfs.main(prog_name="steadyfs", standalone_mode=False, windows_expand_args=False) or exit_status.OK
    except click.ClickException as error:
        output.note(f"steadyfs: {error.format_message()}")
        return exit_status.USAGE
    except (ValueError, ImportError, OSError) as error:
        output.note(f"steadyfs: {error}")
        return exit_status.of(error)
    except click.Abort:
        return exit_status.INTERRUPTED
