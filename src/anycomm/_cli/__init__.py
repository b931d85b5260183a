"""The `anycomm` command."""

import os
import sys
from typing import Annotated, NoReturn

import typer

import anycomm
from anycomm._cli.backends import backends
from anycomm._cli.bench import bench
from anycomm._cli.check import check
from anycomm._cli.common import UsageError, fail, reports_for_its_host
from anycomm._cli.doctor import doctor
from anycomm._cli.report import compare, report
from anycomm._cli.run import run
from anycomm._launch.detect import LaunchError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(backends)
app.command(context_settings={"allow_interspersed_args": False})(run)
for _command in (check, bench, doctor, report, compare):
    app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"anycomm {anycomm.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Collective communication on any backend: start ranks, check them and measure them."""


def main() -> NoReturn:
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="anycomm", standalone_mode=False)
        sys.stdout.flush()
    except (UsageError, LaunchError) as error:
        fail(str(error), 2)
    except anycomm.BackendUnavailableError as error:
        # One that names ranks came from `init`, so rank 0 has it too.
        fail(str(error), 2, every_rank=not error.ranks and reports_for_its_host())
    except anycomm.CommError as error:
        fail(f"{type(error).__name__}: {error}", 1, every_rank=True)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except BrokenPipeError:
        # Otherwise the flush at exit reports the broken pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except Exception as error:
        # Recognised by a method, since the parser's errors are click's classes or typer's own,
        # depending on the version.
        if not hasattr(error, "format_message"):
            raise
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "anycomm"
        fail(f"{error.format_message().rstrip('.')} (see `{command} --help`)", 2)
    sys.exit(status if isinstance(status, int) else 0)
