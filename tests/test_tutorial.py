import re
import shlex

from tests.support.processes import Process
from tests.support.servers import ROOT, free_port


def test_the_tutorial_does_what_it_says(tf, tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    export, call, survive = (text for kind, text in blocks if kind == "python")
    _, dev, worker = (shlex.split(text) for kind, text in blocks if kind == "sh")
    port, scope = free_port(), {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORQ_URL", url := f"redis://127.0.0.1:{port}")
    exec(export, scope)
    capsys.readouterr()
    with Process(*dev, "--port", port, "--lease", "2s").says("listens") as first:
        try:
            with Process(*worker, "--url", url, "--lease", "2s").ready() as second:
                first.ready()
                exec(call, scope)
                submit, collect = survive.replace("50_000", "5000").split("\n", 1)
                exec(submit, scope)
                second.kill()
                exec(collect, scope)
        finally:
            scope.get("client") and scope["client"].close()
            first.stop()
    assert capsys.readouterr().out.split() == ["[10.]", "[10000.]", "64", "True"]
