"""`anycomm doctor`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from anycomm._cli.common import UsageError, choose_backends, fail, let_rank_0_finish, relaunch
from anycomm._launch.detect import LaunchError, detect


def doctor(
    n: Annotated[
        int | None, typer.Option("-n", "--ranks", help="Start this many ranks on this host.")
    ] = None,
    backend: Annotated[
        str | None, typer.Option(help="Backends, as a,b. The default is all that are available.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or kind:N. The default is each backend's own.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the other ranks.")] = 60.0,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Also write the findings to this file.")
    ] = None,
) -> None:
    """Is this job healthy? Runs the preflight on each backend and compares the ranks."""
    if not timeout > 0:
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout:g}")
    try:
        launcher, rank, *_ = detect()
    except LaunchError as error:
        fail(f"fault (launcher): {error}", 1)
    if json_file and rank == 0 and (json_file.is_dir() or not os.access(json_file.parent, os.W_OK)):
        raise UsageError(f"--json can't write {json_file}; name a file in a folder that exists")
    backends = choose_backends(backend, device)
    if (status := relaunch(n, backends)) is not None:
        raise typer.Exit(status)

    from rich.console import Console

    from anycomm.harness import doctor_view
    from anycomm.harness.doctor import diagnose

    # Open MPI gives its ranks a terminal even when its own output goes to a file.
    unsure = launcher in ("openmpi", "pmix") and "TTY_COMPATIBLE" not in os.environ
    console = Console(highlight=False, quiet=rank != 0, force_terminal=False if unsure else None)
    with console.status("waiting for the other ranks") as spinner:
        diagnosis = diagnose(
            [info.name for info in backends],
            named=backend is not None,
            device=device,
            timeout=timeout,
            progress=lambda name: spinner.update(f"testing {name}"),
        )
    doctor_view.show(diagnosis, console)
    if rank == 0 and json_file:
        json_file.write_text(json.dumps(doctor_view.to_json(diagnosis), indent=2) + "\n")
    refused = any(result.status == "unavailable" for result in diagnosis.results)
    if diagnosis.healthy:
        return
    if rank != 0 and not diagnosis.all_joined and not refused:  # rank 0 may be missing
        doctor_view.show_problems(diagnosis, Console(highlight=False, stderr=True))
    let_rank_0_finish()
    raise typer.Exit(2 if refused else 1)
