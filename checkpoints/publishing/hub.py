"""A model repository on the Hub. huggingface_hub finds the token itself, so it never passes through here."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import httpx
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import LocalEntryNotFoundError, LocalTokenNotFoundError, OfflineModeIsEnabled

from checkpoints.files import remove_abandoned_scratch, scratch_folder, writing_to
from checkpoints.model_files import COMPANIONS
from checkpoints.publishing.destinations import lack_of_space
from checkpoints.publishing.ownership import Claim
from checkpoints.publishing.receipt import RECEIPT, Receipt, read_receipt
from checkpoints.run_folder import Publication
from grpo.data.hub_client import HUB_ERRORS, answer_in, is_passing, limit_hub_waits
from grpo.errors import BadInput, Unavailable

# Left from an earlier model, these would be loaded in place of the new one's files, or beside them.
_SUPERSEDED = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_*",
    *(p for p in COMPANIONS if not p.isupper()),
)


class HubRepository:
    def __init__(self, to: str, claim: Claim, private: bool) -> None:
        self._claim = claim
        self._to, self._repo, self._private, self._api = to, to.removeprefix("hf://"), private, HfApi()
        if not re.fullmatch(r"\w[\w.-]{0,95}/\w([\w.-]{0,94}\w)?", self._repo, re.ASCII) or re.search(r"--|\.\.", to):
            raise BadInput(f"Write a Hub destination as hf://OWNER/NAME, and not {to}.")

    def require_ready(self) -> None:
        owner = self._repo.partition("/")[0]
        with self._talking():
            account = self._api.whoami()
            repository = self._api.model_info(self._repo) if self._api.repo_exists(self._repo) else None
        if repository and repository.private is False and self._private:
            raise BadInput(f"{self._to} is public. To publish there, pass --public or set `publish.private=false`.")
        token = account.get("auth", {}).get("accessToken", {})
        writable = [org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read"]
        if owner.lower() not in (name.lower() for name in (account["name"], *writable)):
            raise BadInput(f"{self._to}: the Hub token is {account['name']}'s, who cannot write under {owner}.")
        if token.get("role") == "read":
            raise BadInput(f"{self._to}: the Hub token can only read. Make one with write access.")
        if token.get("role") == "fineGrained" and not any(
            "repo.write" in scope["permissions"]
            and scope["entity"].get("name", owner).lower() in (owner.lower(), self._repo.lower())
            for scope in token.get("fineGrained", {}).get("scoped", [])
        ):
            raise BadInput(f"{self._to}: the fine-grained Hub token has no write access to it.")
        # The Hub puts that one file into every new repository.
        files = {file.rfilename for file in (repository and repository.siblings) or ()} - {".gitattributes"}
        if files and not self._claim.replaces:
            self._claim.require_own(self._to, self._receipt() if RECEIPT in files else None)

    def _receipt(self) -> Receipt | None:
        with tempfile.TemporaryDirectory(prefix="grpoflow-receipt-") as cache, self._talking():
            try:
                return read_receipt(Path(self._api.hf_hub_download(self._repo, RECEIPT, cache_dir=cache)).parent)
            except LocalEntryNotFoundError as error:  # It stands for whatever kept the Hub from answering.
                raise error.__cause__ or error from None

    def lack_of_space(self, size: int) -> str | None:
        remove_abandoned_scratch(_staging_place())
        lack = lack_of_space(Path(tempfile.gettempdir()), size)
        return lack and f"The upload to {self._to} is put together in TMPDIR. {lack} Free some, or set TMPDIR."

    def deliver(self, export: Callable[[Path], None], step: int | None) -> Publication:
        self.require_ready()
        with scratch_folder(_staging_place(), 0o700) as folder:
            with writing_to(folder):
                export(folder)
            self.require_ready()  # An export can take long enough for another run to get there first.
            files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}
            with self._talking():
                if not self._api.repo_exists(self._repo):
                    self._api.create_repo(self._repo, private=self._private, exist_ok=True)
                stale = set(self._api.list_repo_files(self._repo)) - files.keys()
                operations: list[CommitOperation] = [
                    *(CommitOperationAdd(path, file) for path, file in files.items()),
                    *(CommitOperationDelete(path) for path in stale if _is_superseded(path)),
                ]
                # `upload_folder` may split its work into several commits, and show half a model between them.
                message = "Publish the model" + (f" of step {step}" if step else "")
                commit = self._api.create_commit(self._repo, operations, commit_message=message)
        return Publication(step=step, to=self._to, commit=commit.oid, url=f"{self._api.endpoint}/{self._repo}")

    @contextmanager
    def _talking(self) -> Iterator[None]:
        limit_hub_waits()
        try:
            yield
        except LocalTokenNotFoundError:
            raise BadInput(f"{self._to} needs a Hub token. Set HF_TOKEN, or run `hf auth login`.") from None
        except OfflineModeIsEnabled:
            raise BadInput(f"{self._to} cannot be reached while HF_HUB_OFFLINE is set.") from None
        except httpx.LocalProtocolError:
            # Its message would quote the header.
            raise BadInput(f"{self._to}: the Hub token holds characters that no token has.") from None
        except httpx.TransportError as error:
            raise Unavailable(f"The Hub cannot be reached: {type(error).__name__}: {error}") from None
        except HUB_ERRORS as error:
            answer = answer_in(error)
            if is_passing(error):
                cause = f"answered {answer}." if answer else f"cannot be reached: {error}"
                raise Unavailable(f"The Hub {cause}") from None
            if answer is None:
                raise
            advice = " The token is not valid, or may not write there." if answer.startswith(("401", "403")) else ""
            raise BadInput(f"{self._to}: the Hub answered {answer}.{advice}") from None


def _staging_place() -> Path:
    return Path(tempfile.gettempdir(), "grpoflow-upload")


def _is_superseded(path: str) -> bool:
    # In `fnmatch`, a star also matches slashes.
    return any(fnmatch(path, pattern) and path.count("/") == pattern.count("/") for pattern in _SUPERSEDED)
