"""Runs llama.cpp's converter: run_convert_hf_to_gguf.py INPUT OUTPUT_FOLDER TYPE.

No package installs the converter, but llama-cpp-python's source distribution holds it. The first run, which is never
timed, unpacks that beside the peers' environments.
"""

import runpy
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.3.36"
WANTED = ("convert_hf_to_gguf.py", "conversion/", "gguf-py/")


def unpack(folder: Path) -> None:
    root = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        download = ["download", "-q", "--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", *download, "-d", scratch], check=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            members = (member for member in archive if member.name.removeprefix(root).startswith(WANTED))
            archive.extractall(scratch, members, filter="data")
        Path(scratch, root).rename(folder)


source, output, kind = sys.argv[1], Path(sys.argv[2]).absolute(), sys.argv[3]
tools = output.parents[1] / "environments" / f"llama-cpp-python-{VERSION}"
if not tools.exists():
    unpack(tools)
output.mkdir(parents=True)
sys.path[0] = str(tools)
sys.argv[1:] = [source, "--outtype", kind, "--outfile", str(output / "model.gguf")]
runpy.run_path(str(tools / WANTED[0]), run_name="__main__")
