"""Uploading a finished run's export to the Hugging Face hub."""

import contextlib
import logging
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from ninefold.core.errors import InputError, RunError, first_line
from ninefold.pipeline.cache.folders import MODEL_FILE
from ninefold.pipeline.run_folder.model_card import CARD, is_unedited
from ninefold.rl.models.storage.export import ExportConfig

_KEY = "export.push_to_hub"
_log = logging.getLogger(__name__)


def check(config: ExportConfig, *, has_export: bool) -> None:
    """Raise InputError if the export could not be uploaded. Nothing is made on the hub."""
    name = config.push_to_hub
    if name is None:
        return
    if not has_export:
        raise InputError(f"{_KEY}: this run has no export, since it does not merge its experts")
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise InputError(f"{_KEY}: {first_line(error)}") from error
    owner, slash, _ = name.partition("/")
    if not slash:
        raise InputError(f"{_KEY}: needs the form OWNER/NAME")
    if not get_token():
        raise InputError(f"{_KEY}: needs a token; run `hf auth login`, or set HF_TOKEN")

    api = HfApi()
    with _hub_errors(InputError, "the hub did not accept the token"):
        user = api.whoami()
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError(f"{_KEY}: the token can only read")
    owners = [user["name"], *(organization["name"] for organization in user.get("orgs", ()))]
    if owner.lower() not in map(str.lower, owners):
        raise InputError(f"{_KEY}: the token is for {', '.join(owners)}, and not for {owner}")
    with _hub_errors(InputError, f"cannot look up {name}"), contextlib.suppress(RepositoryNotFoundError):
        _stored_files(api, name, private=config.private)


def push(config: ExportConfig, folder: Path, model_files: Collection[str]) -> None:
    """Upload a model's files and its card in one commit, if the config asks for it. No other file is sent."""
    name = config.push_to_hub
    if name is None:
        return
    api = HfApi()
    with _hub_errors(RunError, f"the run has finished, but uploading {folder} failed"):
        url = api.create_repo(name, private=config.private, exist_ok=True)
        stored = _stored_files(api, name, private=config.private)
        sent = list(model_files)
        card = folder / CARD
        if not card.is_file() or not is_unedited(card.read_bytes()):
            _log.warning("%s is yours, so it is not uploaded. `hf upload` would send it.", card)
        elif CARD in stored and not _has_unedited_card(api, name):
            _log.info("The README of %s is yours, and is left as it is.", name)
        else:
            sent.append(CARD)
        # An earlier model's shards or index could be loaded in place of these.
        stale = [file for file in stored if MODEL_FILE.fullmatch(file) and file not in sent]
        additions = [CommitOperationAdd(file, folder / file) for file in sent]
        deletions = [CommitOperationDelete(file) for file in stale]
        api.create_commit(name, [*additions, *deletions], commit_message="Upload Ninefold's export")
    _log.info("The export is at %s", url)


def _stored_files(api: HfApi, name: str, *, private: bool) -> list[str]:
    """Return the files of a repository. Raise InputError if it is public and must not be."""
    repository = api.model_info(name)
    if private and not repository.private:
        raise InputError(f"{_KEY}: {name} is public; choose another name, or set export.private=false")
    return [file.rfilename for file in repository.siblings or ()]


def _has_unedited_card(api: HfApi, name: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return is_unedited(Path(api.hf_hub_download(name, CARD, local_dir=scratch)).read_bytes())


@contextlib.contextmanager
def _hub_errors(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Those of huggingface_hub, its HTTP client and its uploader have no common base.
        raise kind(f"{_KEY}: {what}: {first_line(error)}") from error
