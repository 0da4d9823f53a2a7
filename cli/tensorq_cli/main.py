"""The command's tree, and the one place where an error becomes a line and an exit code."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tensorq import TensorqError
from tensorq_broker.errors import Malformed, Refused, Unavailable, printable
from tensorq_broker.tracing import flush_spans
from tensorq_worker.config.settings import SettingError
from tensorq_worker.model.protocol import LoadError

from . import bulk, failures, gateway, models, requests, rollout, serving, status, tuning, upkeep

_EXPECTED = (TensorqError, Malformed, Refused, Unavailable, LoadError, SettingError, OSError)
_EXTRAS = dict.fromkeys(["rq", "pyarrow", "clevercsv", "google_crc32c"], "bulk")
_EXTRAS |= dict.fromkeys(["aiohttp", "grpc", "uvloop", "google"], "gateway")
_EXTRAS |= dict.fromkeys(["fsspec", "prometheus_client", "tomlkit"], "worker")


def _group(help: str) -> typer.Typer:
    # Typer's own tracebacks can show local variables, and with them a password.
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


app = _group("Batch inference for TensorFlow SavedModels, on Redis streams.")
app.command()(serving.worker)
app.command()(serving.dev)
app.command()(gateway.gateway)
app.command()(requests.predict)
app.command()(models.check)
app.command()(tuning.tune)
app.command()(rollout.rollout)
app.command()(status.status)
app.command()(requests.show)
app.command()(failures.failures)
app.command()(upkeep.purge)
app.command()(upkeep.doctor)

dead = _group("Requests that ran out of attempts.")
dead.command("list")(upkeep.list_dead)
dead.command("replay")(upkeep.replay_dead)
dead.command("purge")(upkeep.purge_dead)
app.add_typer(dead, name="dead")

jobs = _group("Whole data sets, scored at low priority.")
for command in bulk.COMMANDS:
    jobs.command()(command)
app.add_typer(jobs, name="bulk")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("tensorq"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    code: str | int | None = 1
    try:
        app()
    except SystemExit as exit:
        code = exit.code
    except _EXPECTED as error:
        print(f"tensorq: {printable(str(error))}", file=sys.stderr)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        # These two commands share some packages with the worker, but need only their own extra.
        extra = sys.argv[1] if sys.argv[1] in ("bulk", "gateway") else _EXTRAS[error.name]
        print(f"tensorq: this needs tensorq's `{extra}` extra", file=sys.stderr)
    if "tensorflow" in sys.modules:
        # Tearing the interpreter down under a step that was given up on would hang or crash.
        flush_spans()
        sys.stdout.flush()
        os._exit(code if isinstance(code, int) else 0)
    sys.exit(code)
