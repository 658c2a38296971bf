from pathlib import Path

from setuptools import find_packages, setup

# optimum-cli imports every module of this namespace package to find its commands.
REGISTER_NAMESPACE = "optimum.commands.register"

setup(
    name="optimum-ckpt",
    version="0.1.0",
    description="Turn any training checkpoint into a deployable model, in one streaming pass.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["optimum_ckpt*"]), REGISTER_NAMESPACE],
    package_dir={REGISTER_NAMESPACE: "optimum_ckpt/commands/register"},
    package_data={"optimum_ckpt": ["py.typed"]},
    install_requires=[
        "accelerate>=1.0",  # transformers needs it to load a quantized model
        "fsspec>=2024.12",
        "huggingface_hub>=0.34",
        "numba>=0.60",
        "numpy>=1.26",
        "omegaconf>=2.3",
        "optimum>=2.0",
        "regex",
        "rich>=13",
        "safetensors>=0.4.3",
        "torch>=2.4",
        "transformers>=4.57,<6",
    ],
    extras_require={
        "neuron": ["optimum-neuron"],
        "onebit": ["onebitllms", "triton"],  # onebitllms imports triton without declaring it
        "gguf": ["gguf>=0.19"],
        "ray": ["ray[train]"],
        "s3": ["s3fs>=2024.12"],
        "dev": [
            "gguf>=0.19",
            "hypothesis",
            "import-linter",
            "mypy",
            "peft",
            "pytest",
            "pytest-xdist",
            "ruff",
            "sentencepiece",
        ],
    },
    classifiers=[
        "Intended Audience :: Developers",
        "Operating System :: POSIX",
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
    ],
)
