"""`tune`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorq_broker import codec
from tensorq_worker.model import LoadError
from tensorq_worker.settings import parse_duration

from .input_files import read_inputs
from .models import ModelPath
from .options import AsJson, with_settings
from .output import console, duration, print_json, progress, say, table


@with_settings(["devices", "batching"])
def tune(
    path: ModelPath,
    max_latency: Annotated[str, typer.Option(metavar="DURATION", help="The longest step.")] = "1s",
    write: Annotated[
        bool, typer.Option("--write", help="Save the choice in tensorq.toml.")
    ] = False,
    signature: Annotated[str | None, typer.Option(help="Else the model's default.")] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Real rows to use: .npy, .npz or .json.")
    ] = None,
    as_json: AsJson = False,
    *,
    given: dict[str, Any],
) -> None:
    """Measure batch sizes, concurrency, threads, oneDNN and XLA on this machine."""
    from tensorq_worker.sources import Source
    from tensorq_worker.tuning.search import Search, choose, settings_of, updated_config

    source, limit = Source(path), parse_duration(max_latency, "--max-latency")
    source.config()
    search = Search(
        path, given, signature, codec.encode(read_inputs(inputs)) if inputs else None, limit
    )
    with progress() as bar:
        task = bar.add_task("", total=search.trials)
        for done, engine in enumerate(search.run()):
            bar.update(task, completed=done, description=_label(engine))
        bar.update(task, completed=search.trials, description="measured")

    best = choose(search.measures, limit)
    chosen = settings_of(best, search.merges) if best else None
    if as_json:
        print_json({"measures": search.measures, "failures": search.failures, "chosen": chosen})
    else:
        rows: list[tuple[object, ...]] = [
            (
                *(
                    _label(m.engine),
                    m.rows,
                    m.concurrency,
                    duration(m.step * 1000),
                    f"{m.rate:,.0f}",
                ),
                "<- chosen"
                if m is best
                else "changes the answers"
                if not m.agrees
                else "too slow"
                if m.step > limit
                else "",
            )
            for m in search.measures
        ]
        rows += [(_label(engine), "", "", "", "", why) for engine, why in search.failures]
        console().print(table(["engine", "rows", "concurrency", "step", "rows/s", ""], rows))
    if chosen is None:
        raise LoadError(f"no setting gives the same answers within --max-latency {max_latency}")
    if write:
        source.write_config_text(updated_config(source.read_config_text(), chosen))
    if not as_json:
        print(f"\n{updated_config('', chosen)}")
        say(f"saved in {source.shown}/tensorq.toml" if write else "pass --write to save these")


def _label(engine: Mapping[str, Any]) -> str:
    parts = [
        *([f"oneDNN {engine['onednn']}"] if engine["onednn"] != "auto" else []),
        *(["XLA"] if engine["xla"] else []),
        *([f"{engine['threads']} thread(s)"] if engine["threads"] else []),
    ]
    return ", ".join(parts) or "default"
