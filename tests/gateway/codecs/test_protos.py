import subprocess
import sys
from importlib.resources import files

from tensorq_gateway.codecs import protos
from tests.support.servers import ROOT


def test_the_descriptors_are_those_of_the_proto_files(tmp_path):
    fresh = tmp_path / "descriptors.binpb"
    subprocess.run([sys.executable, ROOT / "scripts/compile_protos.py", fresh], check=True)
    kept = files(protos).joinpath(fresh.name).read_bytes()
    assert fresh.read_bytes() == kept, "run scripts/compile_protos.py"
