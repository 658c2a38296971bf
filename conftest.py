import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ |= {
    "TORCHDYNAMO_DISABLE": "1",  # BitNet's layers would otherwise compile themselves
    "USE_HUB_KERNELS": "0",  # transformers 5 would otherwise look for kernels on the Hub
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def case(tmp_path):
    """Unpacks a recorded case, such as "neuron/llama-tp2-plain": checkpoint/, expected/ and perhaps base/."""

    def unpack(name):
        with tarfile.open(Path(__file__).parent / f"tests/cases/{name}.tar.xz") as archive:
            archive.extractall(tmp_path / name, filter="data")
        return tmp_path / name

    return unpack
