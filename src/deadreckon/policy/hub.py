"""Policies on the Hugging Face Hub. Only a name that starts with hf:// reaches the network."""

import re
from pathlib import Path

from deadreckon.errors import InputError, require

FILES = "policy.json", "weights.safetensors"
_NAME = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?(/(?P<folder>.+))?")


def hub_advice(path: Path) -> str:
    """For a missing path that could have been meant as a repository's name."""
    meant = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path.as_posix()) and not path.parent.exists()
    return f" For a Hugging Face repository, write hf://{path.as_posix()}." if meant else ""


def repository_of(folder: Path) -> Path | None:
    """Its repository, if `folder` is in Hugging Face's cache, where every file is a link."""
    homes = (home.parent for home in folder.resolve().parents if home.name == "snapshots")
    return next((home for home in homes if home.name.startswith("models--")), None)


def download_policy(path: Path) -> Path:
    """Fetch the two files of hf://OWNER/NAME[@REVISION][/FOLDER], and return their folder."""
    name = "/".join(path.parts[1:])
    if not (found := _NAME.fullmatch(name)) or ".." in path.parts:
        raise InputError(f"Cannot read hf://{name}. Write hf://OWNER/NAME[@REVISION][/FOLDER].")
    hub, errors = require("huggingface_hub", "hub"), require("huggingface_hub.errors", "hub")

    def fetch(file: Path, revision: str | None) -> Path:
        return Path(hub.hf_hub_download(found["repository"], file.as_posix(), revision=revision))

    offline = False
    for folder in (Path(found["folder"] or ""), Path(found["folder"] or "", "policy")):
        try:
            record = fetch(folder / FILES[0], found["revision"])
            # Both files come from one commit, even if the repository changes in between.
            commit = record.parents[len(folder.parts)].name
            return fetch(folder / FILES[1], commit).parent
        except errors.EntryNotFoundError as error:
            offline |= isinstance(error, errors.LocalEntryNotFoundError)
        except errors.RevisionNotFoundError as error:
            raise InputError(f"hf://{name} has no revision {found['revision']!r}.") from error
        except errors.RepositoryNotFoundError as error:
            raise InputError(
                f"hf://{name} does not exist, or is private. For a private one, run: hf auth login"
            ) from error
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot fetch hf://{name}: {' '.join(str(error).split())}") from error
    if offline:
        raise InputError(f"hf://{name} is not in the cache, and the Hub cannot be reached.")
    raise InputError(f"hf://{name} has no {' with '.join(FILES)}, at its top or under policy/.")
