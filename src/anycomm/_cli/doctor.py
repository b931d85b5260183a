"""`anycomm doctor`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from anycomm._cli.common import (
    UsageError,
    choose_backends,
    fail,
    let_rank_0_finish,
    relaunch,
    why_unsuited,
)
from anycomm._errors import BackendUnavailableError
from anycomm._launch.detect import LaunchError, detect
from anycomm._runtime import backend_choice
from anycomm.harness.doctor_links.settings import Settings
from anycomm.plugin import BackendInfo, Launch

if TYPE_CHECKING:
    from rich.console import Console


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
    links: Annotated[
        bool, typer.Option("--links", help="Find bad hosts and links, by testing pairs of hosts.")
    ] = False,
    all_pairs: Annotated[
        bool, typer.Option("--all-pairs", help="With --links, test every pair of hosts.")
    ] = False,
) -> None:
    """Is this job healthy? Runs the preflight on each backend and compares the ranks."""
    if not timeout > 0:
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout:g}")
    if all_pairs and not links:
        raise UsageError("--all-pairs needs --links")
    try:
        # With --links, MPI is started by a child process, if at all.
        launch = detect(timeout=None) if links else detect()
    except LaunchError as error:
        fail(f"fault (launcher): {error}", 1)
    rank = launch.rank
    if json_file and rank == 0 and (json_file.is_dir() or not os.access(json_file.parent, os.W_OK)):
        raise UsageError(f"--json can't write {json_file}; name a file in a folder that exists")
    backends = choose_backends(backend, device)
    if (status := relaunch(n, backends)) is not None:
        raise typer.Exit(status)
    if links:
        names = _for_links(backends, backend is not None, device, launch)
        settings = Settings(names, device, timeout, all_pairs)
        raise typer.Exit(_check_links(launch, settings, json_file))

    from anycomm.harness import doctor_view
    from anycomm.harness.doctor import diagnose

    console = _console(launch, quiet=rank != 0)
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
        _save(json_file, doctor_view.to_json(diagnosis))
    refused = any(result.status == "unavailable" for result in diagnosis.results)
    if diagnosis.healthy:
        return
    if rank != 0 and not diagnosis.all_joined and not refused:  # rank 0 may be missing
        doctor_view.show_problems(diagnosis, _console(launch, stderr=True))
    let_rank_0_finish()
    raise typer.Exit(2 if refused else 1)


def _console(launch: Launch, **options: Any) -> "Console":
    from rich.console import Console

    # Open MPI gives its ranks a terminal even when its own output goes to a file.
    unsure = launch.launcher in ("openmpi", "pmix") and "TTY_COMPATIBLE" not in os.environ
    return Console(highlight=False, force_terminal=False if unsure else None, **options)


def _save(file: Path, findings: object) -> None:
    file.write_text(json.dumps(findings, indent=2) + "\n")


def _for_links(
    backends: list[BackendInfo], named: bool, device: str | None, launch: Launch
) -> list[str]:
    """Those that can test a link, in the order in which `init` would try them."""
    if named:
        info, *more = backends
        if more:
            raise UsageError("--links measures on one backend; give --backend one name")
        if info.one_host and launch.local_size != launch.size:
            raise UsageError(f"--links needs a backend that reaches other hosts, not {info.name}")
        if reason := why_unsuited(info, launch):
            raise BackendUnavailableError(f"backend {info.name!r} is unavailable: {reason}")
        return [info.name]
    kind = (device or "cpu").partition(":")[0]
    able = [info.name for info in backends if kind in info.memory and not info.one_host]
    preferred = [os.environ.get("ANYCOMM_BACKEND"), *backend_choice.DEFAULTS.get(kind, ()), *able]
    return [name for name in dict.fromkeys(preferred) if name and name in able]


def _check_links(launch: Launch, settings: Settings, json_file: Path | None) -> int:
    from anycomm.harness.doctor_links import view
    from anycomm.harness.doctor_links.report import Report
    from anycomm.harness.doctor_links.run import check_links

    spinner = _console(launch, quiet=launch.rank != 0).status("waiting for the other ranks")

    def publish(report: Report) -> None:
        spinner.stop()
        _console(launch).print(*view.lines(report), sep="\n", soft_wrap=True)
        if json_file:
            _save(json_file, view.to_json(report))

    with spinner:
        return check_links(launch, settings, publish, spinner.update)
