"""Uploads a release to the Hugging Face Hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..core.errors import OptionError, UploadError
from ..formats.weight_files import ADAPTER_CONFIG_NAME, WEIGHT_FORMATS, is_gguf_name


@dataclass(frozen=True)
class Repository:
    name: str
    is_public: bool

    @staticmethod
    def checked(name: str, is_public: bool) -> "Repository":
        """Finds now what would stop the upload after a long conversion."""
        if get_token() is None:
            raise UploadError("--push-to-hub needs a Hub token. Run `hf auth login`, or set HF_TOKEN.")
        api = HfApi()
        with _blamed(f"Cannot push to {name}", "Nothing was converted."):
            validate_repo_id(name)
            account = api.whoami()
            name = name if "/" in name else f"{account['name']}/{name}"
            try:
                is_exposed = not api.repo_info(name).private
            except RepositoryNotFoundError:
                is_exposed = False
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise UploadError("The Hub token is read-only. Log in with one that can write.")
        if is_exposed and not is_public:
            raise OptionError(f"{name} exists and is public. Pass --public to upload there, or choose another name.")
        return Repository(name, is_public)

    def upload(self, folder: Path, names: Sequence[str], message: str) -> str:
        """Commits exactly `names`, and removes earlier weights that a loader might prefer. Returns the URL."""
        api = HfApi()
        with _blamed(f"The upload to {self.name} failed", f"The release is complete in {folder}."):
            url = api.create_repo(self.name, private=not self.is_public, exist_ok=True)
            is_gguf = any(map(is_gguf_name, names))
            stale = [name for name in api.list_repo_files(self.name) if name not in names and _is_weights(name)]
            operations = [
                *(CommitOperationDelete(name) for name in stale if not is_gguf),
                *(CommitOperationAdd(name, folder / name) for name in names),
            ]
            api.create_commit(self.name, operations, commit_message=message)  # type: ignore[arg-type]
        return str(url)


def _is_weights(name: str) -> bool:
    return name == ADAPTER_CONFIG_NAME or any(
        name in (weights.name, weights.index_name, weights.adapter_name) or weights.is_shard(name)
        for weights in WEIGHT_FORMATS.values()
    )


@contextmanager
def _blamed(what: str, consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base across its versions
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise UploadError(f"{what}: {reason.replace(get_token() or '<token>', '<token>')}. {consequence}") from error
