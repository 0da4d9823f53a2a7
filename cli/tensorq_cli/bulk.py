"""`bulk run`, `bulk worker`, `bulk status` and `bulk cancel`."""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Annotated, Any

import typer
from rich.progress import TextColumn

from tensorq import BulkJob, BulkStatus, Client
from tensorq_broker.queue.bulk_store import BulkStore
from tensorq_worker.config.settings import Settings
from tensorq_worker.telemetry import log

from .options import AsJson, Connection, Model, with_connection, with_settings
from .output import console, print_json, progress, say, table

EXIT_BAD_ROWS = 3
_STOP_SECONDS = 20

_RqUrl = Annotated[
    str | None, typer.Option(help="RQ's own Redis, which a cluster needs. Else TENSORQ_RQ_URL.")
]


@with_connection
def run(
    model: Model,
    source: Annotated[str, typer.Argument(metavar="IN", help="One file, local or a URL.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A folder for Parquet parts.")],
    columns: Annotated[
        str | None, typer.Option(metavar="A,B", help="What feeds a single input; else all.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="A column to carry through.")] = None,
    signature: Annotated[str | None, typer.Option(help="Else the model's default.")] = None,
    outputs: Annotated[
        str | None, typer.Option(metavar="A,B", help="The outputs to keep; else all.")
    ] = None,
    header: Annotated[
        bool | None, typer.Option(help="Whether a CSV file has one, if unclear.")
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar=".|,", help="A CSV file's decimal mark, if unclear.")
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Run here, with no bulk worker.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job's id and leave.")] = False,
    rq_url: _RqUrl = None,
    as_json: AsJson = False,
    *,
    connection: Connection,
) -> None:
    """Score a data set, or resume. Exits with 3 if it is done but some rows have an error."""
    if local and detach:
        raise typer.BadParameter("--local runs in this process, so it cannot be detached")
    with connection.client() as client, connection.link() as link:
        job = client.bulk(
            model,
            source,
            out,
            columns=columns.split(",") if columns else None,
            key=key,
            signature=signature,
            outputs=outputs.split(",") if outputs else None,
            header=header,
            decimal=decimal,
            local=local,
            rq_url=rq_url,
        )
        if job.status().state == "running":
            for notice in _notices(
                client, model, None if local else BulkStore(link, connection.namespace)
            ):
                print(notice, file=sys.stderr)
        if detach:
            print_json(job.status()) if as_json else say(job.id)
            return
        status = _follow(job)
    print_json(status) if as_json else say(_summary(status))
    raise typer.Exit(1 if status.state != "done" else EXIT_BAD_ROWS if status.rows_failed else 0)


@with_connection
@with_settings(["log_format"])
def worker(rq_url: _RqUrl = None, *, given: dict[str, Any], connection: Connection) -> None:
    """Run chunks of bulk jobs, until SIGTERM. It needs no TensorFlow."""
    from tensorq._bulk.job import open_queue
    from tensorq._bulk.worker import work

    log.configure(Settings(**given).log_format, sys.stderr)
    stops: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: stops.append(number))
    threading.Thread(target=_exit_if_slow_to_stop, args=(stops,), daemon=True).start()
    with connection.client() as client:
        session = client._session
        queue = open_queue(session, rq_url)
        session.ask(lambda inspector: inspector.models())
        log.info("ready", redis=session.address, namespace=session.namespace)
        work(
            session, queue, lambda: bool(stops), lambda job, n: log.info("chunk", job=job, index=n)
        )
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    log.info("stopped")


@with_connection
def status(
    job: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="An id or OUT; else all.")
    ] = None,
    as_json: AsJson = False,
    *,
    connection: Connection,
) -> None:
    """Show bulk jobs. They are listed for a week after they end."""
    with connection.client() as client, connection.link() as link:
        ids = [job] if job else BulkStore(link, connection.namespace).jobs()
        found = [_attach(client, each).status() for each in ids]
    if as_json:
        print_json({"jobs": found})
    elif found:
        rows = (
            (
                s.id,
                s.model,
                s.state,
                f"{s.rows_done:,}/{s.rows:,}",
                f"{s.rows_failed:,}",
                s.out,
                s.message,
            )
            for s in found
        )
        console().print(table(["id", "model", "state", "rows", "errors", "out", ""], rows))
    else:
        say("there are no bulk jobs")


@with_connection
def cancel(
    job: Annotated[str, typer.Argument(metavar="JOB", help="An id, or OUT.")],
    as_json: AsJson = False,
    *,
    connection: Connection,
) -> None:
    """Stop a job. Its parts stay, and `bulk run` resumes it."""
    with connection.client() as client:
        attached = _attach(client, job)
        attached.cancel()
        print_json(attached.status()) if as_json else say(_summary(attached.status()))


COMMANDS = (run, worker, status, cancel)


def _attach(client: Client, job: str) -> BulkJob:
    from tensorq._bulk.planning import job_id

    return BulkJob(client._session, job if re.fullmatch(r"[0-9a-f]{12}", job) else job_id(job))


def _notices(client: Client, model: str, store: BulkStore | None) -> Iterator[str]:
    if store and not store.has_worker():
        yield "no bulk worker is running; start `tensorq bulk worker`, or pass --local"
    if not client.status(model).workers:
        yield f"no worker is serving {model}; the job waits for one"


def _follow(job: BulkJob) -> BulkStatus:
    ended: Future[BulkStatus] = Future()

    def wait() -> None:
        try:
            ended.set_result(job.wait())
        except Exception as error:
            ended.set_exception(error)

    first, began = job.status(), time.monotonic()
    waiting = threading.Thread(target=wait, daemon=True)  # A daemon, so that Ctrl-C is prompt.
    waiting.start()
    with progress(TextColumn("{task.fields[rate]:,.0f} rows/s")) as bar:
        task = bar.add_task(first.model, total=first.rows, completed=first.rows_done, rate=0)
        while waiting.is_alive():
            waiting.join(0.5)
            done = job.status().rows_done
            bar.update(
                task, completed=done, rate=(done - first.rows_done) / (time.monotonic() - began)
            )
    return ended.result()


def _summary(status: BulkStatus) -> str:
    counts = f"{status.rows_done:,} of {status.rows:,} rows, {status.rows_failed:,} with an error"
    counts += " (see the error column)" if status.rows_failed else ""
    return f"{status.state}: {counts}, in {status.out}" + (
        f"; {status.message}" if status.message else ""
    )


def _exit_if_slow_to_stop(stops: list[int]) -> None:
    """A stalled filesystem or Redis must not hold a stop up. The chunk's lease covers the rest."""
    while not stops:
        time.sleep(0.2)
    time.sleep(_STOP_SECONDS)
    os._exit(0)
