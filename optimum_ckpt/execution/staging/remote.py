"""Staging in object storage. On S3 a file is a multipart upload, which stays invisible until it is completed."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from ...core.errors import OutputError
from ...core.remote import RemotePath, for_each, forget_listings, requesting
from ...core.tensors import LazyTensor
from ..blocks import OnBlock, stream
from .base import COMMITTING_NAME, LOCK_NAME, STAGING_NAME, Receipt, Staging, in_use

PART_BYTES = 6 << 20  # S3 wants at least 5 MiB
MAX_PARTS = 10_000
LEASE_SECONDS = 90
STAGED_SUFFIX = ".staged"


@dataclass(frozen=True)
class PrefixStaging(Staging):
    """For any fsspec file system: files are written under a hidden prefix, and moved."""

    @property
    def filesystem(self) -> Any:
        return cast(RemotePath, self.area).store.filesystem

    def write(self, token: str, name: str, content: LazyTensor, workers: int, on_block: OnBlock) -> Any:
        def pass_on(block: np.ndarray) -> None:
            with requesting(self.output / name):
                file.write(block.data)
            on_block(block)

        with requesting(self.output / name):
            file = self.filesystem.open(_key(self._staged(token)), "wb")
        try:
            stream(content, workers, in_order=pass_on)
        finally:
            with requesting(self.output / name):
                file.close()

    def holds(self, receipt: Receipt) -> bool:
        return self._staged(receipt.token).is_file()

    def keep_only(self, tokens: Collection[str]) -> None:
        forget_listings([self.area])
        others = [path for path in self.area.glob(f"*{STAGED_SUFFIX}") if path.stem not in tokens]
        for_each(self._discard, others, near=self.area)

    def commit(self, receipts: Mapping[str, Receipt], stale: Sequence[Path]) -> None:
        self.put(COMMITTING_NAME, b"")
        for path in stale:
            self.remove(path)
        for name, receipt in receipts.items():
            with requesting(self.output / name):
                self._place(name, receipt)

    def put(self, name: str, data: bytes, **options: Any) -> None:
        with requesting(self.area / name):
            self.filesystem.pipe_file(_key(self.area / name), data, **options)

    def remove(self, path: Path) -> None:
        with suppress(FileNotFoundError), requesting(path):
            self.filesystem.rm_file(_key(path))

    def _place(self, name: str, receipt: Receipt) -> None:
        self.filesystem.makedirs(_key((self.output / name).parent), exist_ok=True)
        self.filesystem.mv(_key(self._staged(receipt.token)), _key(self.output / name))

    def _discard(self, staged: Path) -> None:
        self.remove(staged)

    def _staged(self, token: str) -> Path:
        return self.area / (token + STAGED_SUFFIX)


@dataclass(frozen=True)
class S3Staging(PrefixStaging):
    """The staged object only names the upload, so that any later run can abort it."""

    def write(self, token: str, name: str, content: LazyTensor, workers: int, on_block: OnBlock) -> Any:
        bucket, _, key = _key(self.output / name).partition("/")
        upload = {"Bucket": bucket, "Key": key}
        self.put(token + STAGED_SUFFIX, json.dumps(upload).encode())  # in case we die before we learn its id
        upload["UploadId"] = self._call("create_multipart_upload", **upload)["UploadId"]
        self.put(token + STAGED_SUFFIX, json.dumps(upload).encode())
        size, parts = max(PART_BYTES, -(-content.nbytes // MAX_PARTS)), {}

        def send(start: int, block: np.ndarray) -> None:
            number = start // size + 1
            parts[number] = self._call("upload_part", **upload, PartNumber=number, Body=block.tobytes())["ETag"]

        if not content.nbytes:
            send(0, np.empty(0, np.uint8))
        stream(content, workers, in_worker=send, in_order=on_block, block_bytes=size)
        listed = [{"PartNumber": number, "ETag": parts[number]} for number in sorted(parts)]
        return upload | {"MultipartUpload": {"Parts": listed}}

    def holds(self, receipt: Receipt) -> bool:
        upload = {key: receipt.details[key] for key in ("Bucket", "Key", "UploadId")}
        return super().holds(receipt) and bool(self._call("list_parts", **upload, MaxParts=1))

    def _place(self, name: str, receipt: Receipt) -> None:
        self._call("complete_multipart_upload", **receipt.details)
        self.remove(self._staged(receipt.token))

    def _discard(self, staged: Path) -> None:
        with suppress(FileNotFoundError, ValueError):  # completed or aborted already
            upload = json.loads(staged.read_bytes())
            for identifier in [upload["UploadId"]] if "UploadId" in upload else self._unrecorded(upload):
                with suppress(FileNotFoundError):
                    self._call("abort_multipart_upload", **upload | {"UploadId": identifier})
        self.remove(staged)

    def _unrecorded(self, upload: dict[str, str]) -> set[str]:
        """The ids of that file's uploads which no staged object names."""
        listed = self._call("list_multipart_uploads", Bucket=upload["Bucket"], Prefix=upload["Key"])
        identifiers = {each["UploadId"] for each in listed.get("Uploads", []) if each["Key"] == upload["Key"]}
        for staged in self.area.glob(f"*{STAGED_SUFFIX}"):
            with suppress(FileNotFoundError):  # discarded meanwhile
                identifiers.discard(json.loads(staged.read_bytes()).get("UploadId"))
        return identifiers

    def _call(self, method: str, **arguments: Any) -> Any:
        with requesting(self.output):
            return self.filesystem.call_s3(method, **arguments)


@contextmanager
def claim_prefix(output: Any) -> Iterator[Staging]:
    staging = (S3Staging if output.protocol == "s3" else PrefixStaging)(output, output / STAGING_NAME)
    if output.protocol != "s3":  # which has no folders, and would create a mistyped bucket
        with requesting(output):
            staging.filesystem.makedirs(_key(staging.area), exist_ok=True)
    with _leased(staging):
        try:
            forget_listings([output])
            yield staging
        finally:
            with suppress(OSError):  # the next run clears what is left
                staging.keep_only(())
                for_each(
                    staging.remove, [path for path in staging.area.iterdir() if path.name != LOCK_NAME], near=output
                )
    with suppress(Exception):  # only where folders exist
        if output.protocol != "s3":
            staging.filesystem.rmdir(_key(staging.area))


@contextmanager
def _leased(staging: PrefixStaging) -> Iterator[None]:
    """No lock there ends with its process. So the holder keeps renewing this one, and says who it is."""
    lock, holder = staging.area / LOCK_NAME, {"host": socket.gethostname(), "pid": os.getpid(), "run": uuid.uuid4().hex}

    def sign(mode: str = "overwrite") -> None:
        staging.put(LOCK_NAME, json.dumps(holder | {"until": time.time() + LEASE_SECONDS}).encode(), mode=mode)

    def renew() -> None:
        while not stopped.wait(LEASE_SECONDS / 4):
            with suppress(OSError):
                sign()

    if (other := _read_lease(lock)) is not None:
        if _is_alive(other):
            raise in_use(staging.output, f"Wait for it (or {LEASE_SECONDS} s, if it was killed on another machine)")
        staging.remove(lock)
    try:
        sign("create")
    except OSError:
        if (other := _read_lease(lock)) is None:
            raise
        if other.get("run") != holder["run"]:  # otherwise a retry met our own first attempt
            raise in_use(staging.output) from None
    stopped, renewal = threading.Event(), threading.Thread(target=renew, daemon=True)
    renewal.start()
    try:
        yield
    finally:
        stopped.set()
        renewal.join()
        with suppress(OSError):
            staging.remove(lock)


def _read_lease(lock: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(lock.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError) as error:
        raise OutputError(f"{lock} is not a lock of ours. Remove it.") from error


def _is_alive(lease: dict[str, Any]) -> bool:
    if lease.get("host") == socket.gethostname():
        try:
            os.kill(lease["pid"], 0)
        except OSError as error:
            return isinstance(error, PermissionError)
    return bool(time.time() < lease.get("until", 0))


def _key(path: Path) -> str:
    return cast(RemotePath, path).key
