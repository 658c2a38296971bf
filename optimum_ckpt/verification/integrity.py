"""Checks of one model against itself. Each returns its problems, and names the files or tensors."""

from collections.abc import Iterable
from pathlib import Path

from ..core.boxes import Box
from ..core.errors import DamagedCheckpointError, findings, some
from ..core.files import Storage, inside, storages_of
from ..core.model import Tensors
from ..core.numeric import must_be_finite
from ..core.tensors import LazyTensor
from ..formats.manifest import CARD_NAME, digest_of, read_digests
from ..formats.weight_files import weight_files_in
from ..formats.zip_file import Crc32
from .reading import Reader


def checksummed(tensors: Iterable[LazyTensor]) -> list[Storage]:
    found = [storage for storage in storages_of(tensors) if storage.crc is not None]
    return sorted(found, key=lambda storage: (storage.file.path, storage.start))


def crc_problems(storages: list[Storage], tensors: Tensors, reader: Reader) -> list[str]:
    def is_corrupt(storage: Storage) -> bool:
        return bool(Crc32.of(storage.as_bytes()).value() != storage.crc)

    verdicts = reader.map(is_corrupt, storages, [storage.nbytes for storage in storages])
    corrupt = {storage for storage, verdict in zip(storages, verdicts, strict=True) if verdict}
    if not corrupt:
        return []
    names = [name for name, tensor in tensors.items() if corrupt & storages_of([tensor])]
    files = sorted({str(storage.file.path) for storage in corrupt})
    return [f"Bytes changed since saving (CRC) in {some(files)}" + (f", affecting {some(names)}." if names else ".")]


def non_finite_problems(tensors: Tensors, reader: Reader) -> list[str]:
    from ..core.kernels import count_non_finite

    def count(name: str, box: Box) -> int:
        return count_non_finite(tensors[name].read(box).reshape(-1))

    floats = {name: tensor for name, tensor in tensors.items() if must_be_finite(tensor, name)}
    names = [name for name, counts in reader.map_pieces(count, floats).items() if any(counts)]
    return [f"NaN or infinity in {some(names)}."] if names else []


def manifest_findings(manifest: Path, reader: Reader) -> tuple[list[str], list[str]]:
    """Problems, and notes. Editing the card is no problem."""
    folder, recorded = manifest.parent, read_digests(manifest)

    def has_changed(name: str) -> bool | None:
        path = inside(folder, name)
        try:
            content = Storage.of_file(path).as_bytes()
        except DamagedCheckpointError:
            return None
        return content.nbytes != recorded[name].bytes or digest_of(content) != recorded[name]

    sizes = [size if type(size := digest.bytes) is int else 0 for digest in recorded.values()]
    verdicts = dict(zip(recorded, reader.map(has_changed, list(recorded), sizes), strict=True))
    notes = [f"{CARD_NAME} was edited after the export."] if verdicts.pop(CARD_NAME, False) is not False else []
    weights = [path.name for path in weight_files_in(folder)]
    found = {
        "Listed in the manifest, but missing": [name for name, verdict in verdicts.items() if verdict is None],
        "Changed since the export (SHA-256)": [name for name, verdict in verdicts.items() if verdict],
        "Weights that the manifest does not list": [name for name in weights if name not in recorded],
    }
    return findings(found), notes
