"""The files of one repository on the Hugging Face Hub, online or from the hub's cache."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from tightrope.schemas.errors import PipelineError, did_you_mean

_REFERENCE = re.compile(
    r"hf://(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)
_LISTING_TIMEOUT_S = 10
_CHUNK_BYTES = 1 << 20


def open_reference(reference: str) -> tuple[Repository, str]:
    """Give the repository that `reference` names, and the file in it, which is empty if it names none."""
    match = _REFERENCE.fullmatch(reference)
    if match is None:
        raise PipelineError("a hub reference is written hf://owner/repository[@revision][/file]")
    # huggingface_hub reads these on import. Xet holds large parts of a file in memory; plain HTTP streams it.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_XET="1")
    from huggingface_hub import constants

    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES  # Several copies of a chunk are alive at once.
    return Repository(match["name"], unquote(match["revision"] or "main")), match["file"] or ""


class Repository:
    """A repository on the hub. Its first file fixes `revision` as a commit, so all come from the same one."""

    def __init__(self, name: str, revision: str) -> None:
        from huggingface_hub import constants, errors, get_session, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        self.name = name
        self.revision = revision
        self.listing: frozenset[str] | None = None
        self._unreachable = ""
        self._refusal = ""
        # The request that model_info makes; importing that function costs 17 MiB.
        url = f"{constants.ENDPOINT}/api/models/{name}/revision/{quote(revision, safe='')}"
        try:
            response = get_session().get(url, headers=build_hf_headers(), timeout=_LISTING_TIMEOUT_S)
            hf_raise_for_status(response)
            self.listing = frozenset(sibling["rfilename"] for sibling in response.json()["siblings"]) or None
        except (errors.HfHubHTTPError, ValueError, KeyError, TypeError):
            pass  # Some mirrors serve files but no listings, and a download tells what else is wrong.
        except errors.OfflineModeIsEnabled:
            self._unreachable = "HF_HUB_OFFLINE is set"
        except Exception as error:  # The HTTP library, and so its errors, differ between the client's versions.
            self._unreachable = f"the hub cannot be reached ({error})"

    def find(self, file: str) -> Path | None:
        """Give a file's place in the hub's cache, downloading it if need be, or give None if it is not to be had."""
        from huggingface_hub import errors, hf_hub_download

        if self.listing is not None and file not in self.listing:
            return None
        offline = bool(self._unreachable)
        try:
            path = Path(hf_hub_download(self.name, file, revision=self.revision, local_files_only=offline))
        except errors.EntryNotFoundError as error:
            cause = error.__cause__
            if isinstance(error, errors.LocalEntryNotFoundError) and not offline:
                # Mirrors say "no such file" with a bare status, which the client takes for a failed connection.
                status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
                if self.listing is not None or status not in (403, 404):
                    raise self._explain(cause or error) from error
                self._refusal = f"the hub answered {status}"
            return None
        except Exception as error:
            raise self._explain(error) from error
        self.revision = path.parents[file.count("/")].name
        return path

    def get(self, file: str) -> Path:
        """Give what `find` gives, or raise the error for a missing file."""
        if path := self.find(file):
            return path
        raise self.missing(file, did_you_mean(file, self.listing or ()))

    def missing(self, what: str, advice: str = "") -> PipelineError:
        """Make the error for something that was not found, with the likeliest cause."""
        if self._unreachable:
            return PipelineError(f"{self._unreachable}, and the hub's cache has no {what}; run once while online")
        if self._refusal:
            return PipelineError(f"found no {what} ({self._refusal}); check the repository, revision and file name")
        return PipelineError(f"the repository has no {what}{advice}")

    def _explain(self, error: BaseException) -> PipelineError:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return PipelineError(
                f"the repository is gated; accept its terms on the hub's page for {self.name}, then set HF_TOKEN"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return PipelineError(f"the hub has no repository {self.name!r}; if it is private, set HF_TOKEN")
        if isinstance(error, errors.RevisionNotFoundError):
            return PipelineError(f"the repository has no branch, tag or commit {self.revision!r}")
        return PipelineError(f"cannot download: {' '.join(str(error).split())}")
