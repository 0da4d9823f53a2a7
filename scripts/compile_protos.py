"""Compile the gateway's .proto files to descriptors: compile_protos.py [FILE]"""

import sys
from pathlib import Path

from grpc_tools import protoc

FOLDER = Path(__file__).parents[1] / "gateway/tensorq_gateway/codecs/protos"

out = sys.argv[1] if len(sys.argv) > 1 else FOLDER / "descriptors.binpb"
sources = sorted(path.name for path in FOLDER.glob("*.proto"))
sys.exit(protoc.main(["protoc", f"-I{FOLDER}", f"--descriptor_set_out={out}", *sources]))
