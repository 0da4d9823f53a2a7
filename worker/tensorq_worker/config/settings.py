"""Every setting, declared once: flags, variables, TOML keys and the reference come from here."""

import difflib
import tomllib
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, NamedTuple

from tensorq_broker.errors import brief

from . import setting_kinds as kinds
from .setting_kinds import Kind

CONFIG_FILE = "tensorq.toml"


class SettingError(ValueError):
    pass


class Setting(NamedTuple):
    name: str
    default: Any  # As a user would write it.
    kind: Kind
    help: str
    per_process: bool  # All the models of one worker share it.
    toml_only: bool
    runs_code: bool  # Whoever can write to a model's folder must not be able to set it.

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def shown_default(self) -> str:
        if isinstance(self.default, bool):
            return str(self.default).lower()
        return "" if self.default in ("", {}, []) else str(self.default)

    @property
    def variable(self) -> str:
        return f"TENSORQ_{self.name.upper()}"


def _setting(
    default: object,
    kind: Kind,
    help: str,
    *,
    per_process: bool = False,
    toml_only: bool = False,
    runs_code: bool = False,
) -> Any:
    declared = Setting("", default, kind, help, per_process, toml_only, runs_code)
    return field(default_factory=lambda: kind.parse(default), metadata={"setting": declared})


@dataclass(frozen=True)
class Settings:
    """Durations are in seconds, sizes in bytes."""

    max_batch_size: int = _setting(
        64,
        kinds.whole(1, 65536),
        "Rows in one step, over all replicas. Higher gives more throughput and longer steps.",
    )
    batch_timeout: float | None = _setting(
        "auto",
        kinds.duration("0ms", "1h", auto=True),
        "How long a request may wait for its batch to fill, from its arrival in Redis. auto waits "
        "up to 2 ms, and only while more rows seem to be coming.",
    )
    batching: str = _setting(
        "auto",
        kinds.choice("auto", "on", "off"),
        "auto merges requests where a probe shows that safe; on skips the probe, on your word; "
        "off never merges.",
    )
    concurrency: int = _setting(
        1,
        kinds.whole(1, 64),
        "Steps at once on one loaded model. Each needs its own device memory.",
    )
    devices: tuple[str, ...] = _setting(
        "auto",
        kinds.DEVICES,
        "One replica runs on each. auto is all GPUs, else the CPU; cpu:N are logical CPUs.",
        per_process=True,
    )
    lease: float = _setting(
        "15s",
        kinds.duration("200ms", "1d"),
        "How long a silent worker keeps its requests. Lower recovers sooner from a crash; too low "
        "takes a pause for one. Give all of a model's workers the same.",
    )
    max_attempts: int = _setting(
        3,
        kinds.whole(1, 100),
        "Starts before a request fails as worker_lost. 1 never runs a request twice, but fails "
        "whatever a dying worker had started.",
    )
    step_timeout: float = _setting(
        "5m",
        kinds.duration("100ms", "1d"),
        "The worker exits if a step, or decoding, takes longer. Keep it above the slowest step.",
    )
    grace: float = _setting(
        "25s",
        kinds.duration("0s", "1d"),
        "Time to finish after SIGTERM. Keep it above one step, and below the platform's kill.",
        per_process=True,
    )
    result_ttl: float = _setting(
        "1h",
        kinds.duration("1ms", "3650d"),
        "How long a settled record stays, unless its request says. Unread results fill Redis.",
    )
    reload_interval: float = _setting(
        "10s", kinds.duration("0s", "1d"), "How often to look for a new version. 0 never looks."
    )
    warm_up: bool = _setting(
        True,
        kinds.SWITCH,
        "Run the model before the first claim. Without it, first requests are slow.",
    )
    burst: bool = _setting(False, kinds.SWITCH, "Exit once no request is left.", per_process=True)
    metrics_port: int = _setting(
        0,
        kinds.whole(0, 65535),
        "Serve /metrics, /livez and /readyz on this port. 0 serves nothing.",
        per_process=True,
    )
    metrics_host: str = _setting(
        "127.0.0.1",
        kinds.HOST,
        "The address that the metrics port binds to. It has no authentication.",
        per_process=True,
    )
    log_format: str = _setting(
        "text", kinds.choice("text", "json"), "Logs are one line an event.", per_process=True
    )
    max_request_bytes: int = _setting(
        "64MiB", kinds.SIZE, "Larger inputs fail as invalid_input, without being decoded."
    )
    max_waiting_bytes: int = _setting(
        "128MiB",
        kinds.SIZE,
        "The worker stops claiming while this much input waits for a step. It bounds memory, and "
        "also the size of a batch.",
    )
    threads: int = _setting(
        0,
        kinds.whole(0, 1024),
        "CPU threads inside one TensorFlow op. 0 is one for each core.",
        per_process=True,
    )
    onednn: str = _setting(
        "auto",
        kinds.choice("auto", "on", "off"),
        "oneDNN's CPU kernels: much faster or much slower, by model. auto leaves it to TensorFlow.",
        per_process=True,
    )
    xla: bool | None = _setting(
        "auto",
        kinds.SWITCH_OR_AUTO,
        "Compile the model with XLA: once for each shape, so see batch_sizes. auto compiles only "
        "the full batches of a small, plain model on one CPU, if warm-up finds that faster.",
    )
    batch_sizes: tuple[int, ...] | None = _setting(
        "",
        kinds.SIZES,
        "Fill each replica's share up to the next of these row counts; the filler is dropped. "
        "The default is the powers of 4 with xla on, the powers of 2 on a GPU, and else off.",
    )
    op_library: tuple[str, ...] = _setting(
        [],
        kinds.LIBRARIES,
        "Load custom ops from this Python module, such as tensorflow_text, or .so file. Repeat "
        "the flag for several, or put commas between them in the variable. It runs code, so it "
        "cannot be set in tensorq.toml.",
        per_process=True,
        runs_code=True,
    )
    pad: dict[str, Any] = _setting(
        {},
        kinds.FILLS,
        "Pad these inputs along axis 1, so that different lengths merge. It changes the answers "
        "of a model that has no mask.",
        toml_only=True,
    )
    pad_multiple: int = _setting(
        1,
        kinds.whole(1, 65536),
        "Round the padded length up to a multiple of this.",
        toml_only=True,
    )
    mask: str = _setting(
        "",
        kinds.NAME,
        "An input that is all ones when a request leaves it out.",
        toml_only=True,
    )
    trim: tuple[str, ...] = _setting(
        [],
        kinds.NAMES,
        "Cut these outputs back to the request's own length along axis 1.",
        toml_only=True,
    )


def _declared(of: Field[Any]) -> Setting:
    setting: Setting = of.metadata["setting"]
    return setting._replace(name=of.name)


SETTINGS = {each.name: _declared(each) for each in fields(Settings)}


def parse_setting(name: str, value: object, where: str) -> Any:
    return _parse(SETTINGS[name].kind, value, where)


def parse_duration(value: str, where: str) -> float:
    return float(_parse(kinds.duration("0ms", "3650d"), value, where))


def _parse(kind: Kind, value: object, where: str) -> Any:
    try:
        return kind.parse(value)
    except ValueError:
        raise SettingError(f"{where} is {brief(value)}; it must be {kind.accepts}") from None


def parse_config(text: bytes, where: str) -> dict[str, Any]:
    """The settings in a tensorq.toml."""
    try:
        document = tomllib.loads(text.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise SettingError(f"{where} is not UTF-8; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SettingError(f"{where} is not valid TOML: {error}") from None
    for key in document.keys() - SETTINGS.keys():
        close = difflib.get_close_matches(key.lower(), SETTINGS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(SETTINGS)}"
        raise SettingError(f"{where} has the unknown key {brief(key)}; {hint}")
    for setting in (SETTINGS[key] for key in document if SETTINGS[key].runs_code):
        raise SettingError(
            f"{where} sets {setting.name}, which runs code and so is never read from a model's "
            f"folder; pass {setting.flag}, or set {setting.variable}"
        )
    return {key: parse_setting(key, value, f"{key} in {where}") for key, value in document.items()}


def resolve(
    given: Mapping[str, Any], configs: Mapping[str, Mapping[str, Any]]
) -> dict[str, Settings]:
    """Each model's settings: flags and variables, else its tensorq.toml, else the defaults."""
    shared: dict[str, Any] = {}
    for config in configs.values():
        for key, value in config.items():
            is_open = SETTINGS[key].per_process and key not in given
            if is_open and shared.setdefault(key, value) != value:
                raise SettingError(
                    f"the models' {CONFIG_FILE} files disagree on {key}, which a worker has only "
                    f"once; pass {SETTINGS[key].flag}, or serve them from separate workers"
                )
    return {model: Settings(**{**config, **shared, **given}) for model, config in configs.items()}
