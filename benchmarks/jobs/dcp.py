from ..harness import Input, Job, Peer

COMMAND = "ckpt consolidate {input} {output}"
ACCELERATE = Peer("accelerate merge-weights", (), "-m accelerate.commands.merge {input} {output}")
TORCH = Peer("torch consolidate_safetensors_files", (), "benchmarks/peers/run_torch_consolidation.py {input} {output}")
# Each rank's file starts with its weights, and Adam's two moments follow.
COPY_WEIGHTS = (
    'mkdir {output} && for f in {input}/*.distcp; do dd if="$f" of={output}/"$(basename "$f")" bs=4M '
    'iflag=count_bytes count=$(($(stat -c %s "$f") / 3)); done'
)


def saved(function: str, shape: str = "1b", ranks: int = 8) -> Input:
    return Input(f"benchmarks.dcp_inputs:{function}", (shape, ranks))


JOBS = [
    Job("dcp, 8 ranks, 2.3 GB", saved("fsdp"), COMMAND, ACCELERATE, must_be=4, within_cp=1.25, headline="FSDP (DCP)"),
    Job(
        "dcp, 8 ranks, 2.3 GB among 7 GB with the optimizer",
        saved("fsdp_with_optimizer"),
        COMMAND,
        within_cp=1.25,
        copy=COPY_WEIGHTS,
    ),
    Job("dcp, 8 ranks, 8.4 GB", saved("fsdp", "4b"), COMMAND, ACCELERATE, must_be=2, within_cp=1.25),
    Job("dcp safetensors, 8 ranks, 2.3 GB", saved("dcp_safetensors"), COMMAND, TORCH, must_be=3, within_cp=1.25),
    Job("dcp safetensors, 8 ranks, 8.4 GB", saved("dcp_safetensors", "4b"), COMMAND, TORCH, must_be=2, within_cp=1.25),
]
