"""Joins DCP's sharded safetensors with torch's own function: INPUT OUTPUT."""

import os
import sys
from pathlib import Path

from safetensors import safe_open
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

source, output = map(Path, sys.argv[1:])
with safe_open(min(source.glob("shard-*.safetensors")), "pt") as first:
    names = first.keys()
output.mkdir()
consolidate_safetensors_files(str(source), str(output), dict.fromkeys(names, 1), num_threads=os.cpu_count() or 1)
