"""Prints docs/settings.md, from the settings as the code declares them."""

from tensorq_worker.config.settings import SETTINGS

HEAD = """\
# Settings

<!-- Made by `make settings-page` from worker/tensorq_worker/config/settings.py. -->

A setting comes from its flag, else its variable, else `tensorq.toml` in the model's folder, else
its default. `max_batch_size` in the file is `--max-batch-size` and `TENSORQ_MAX_BATCH_SIZE`. A
switch such as `warm_up` is `--warm-up` or `--no-warm-up`, and `true` or `false` elsewhere.
Durations read `5ms`, `30s`, `5m`, `1h` or `7d`. The file is read once, at start-up; an unknown
key in it is an error.

## Connection

Every command that uses Redis takes these. They cannot be set in `tensorq.toml`.

| flag | variable | default |
|---|---|---|
| `--url` | `TENSORQ_URL`, then `REDIS_URL` | `redis://127.0.0.1:6379`; see [URLs](sdk.md#urls) |
| `--namespace` | `TENSORQ_NAMESPACE` | `tq` |
| `--no-tls-verify` | `TENSORQ_TLS_VERIFY=false` | certificates are checked |
| `[NAME=]PATH...` of `worker` and `dev` | `TENSORQ_MODELS`, space-separated | |
| `--rq-url` of `bulk run` and `bulk worker` | `TENSORQ_RQ_URL` | the same Redis |"""

SECTIONS = {
    "For each model": lambda s: not (s.per_process or s.toml_only),
    "For the whole process": lambda s: s.per_process,
    "Only in tensorq.toml": lambda s: s.toml_only,
}


def page():
    lines = [HEAD]
    for title, belongs in SECTIONS.items():
        lines += [
            "",
            f"## {title}",
            "",
            "| setting | default | takes | meaning |",
            "|---|---|---|---|",
        ]
        for s in filter(belongs, SETTINGS.values()):
            shown = s.shown_default and f"`{s.shown_default}`"
            lines.append(f"| `{s.name}` | {shown} | {s.kind.accepts} | {s.help} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
