"""Finding a folder by path, `gs://` address or Hugging Face id."""

import os
import re
from collections.abc import Sequence
from typing import Literal

from etils import epath

from pmvla_jax.errors import InputError

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")


def is_remote(path: str | os.PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: epath.Path) -> epath.Path:
    """`resolve` alone would put the working folder in front of a bucket's address."""
    return path if is_remote(path) else path.resolve()


def locate(
    source: str | os.PathLike, kind: Literal["model", "dataset"], *, only: Sequence[str] | None = None
) -> epath.Path:
    """A path that exists, or else the cached copy of the hub repository `owner/name[@revision]`."""
    path = epath.Path(source).expanduser()
    if path.exists():
        return path
    hub_id = _HUB_ID.fullmatch(os.fspath(source))
    # A mistyped path inside a local folder must not fetch a stranger's repository of that name.
    if not hub_id or path.parts[0] in os.listdir():
        raise InputError(f"{source} does not exist.")

    import huggingface_hub  # Slow to import, and local paths never need it.

    try:
        folder = huggingface_hub.snapshot_download(
            hub_id["repository"],
            repo_type=kind,
            revision=hub_id["revision"],
            allow_patterns=list(only) if only else None,
        )
    except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{source} is not a folder, and the hub gave no such {kind}: {reason}") from error
    return epath.Path(folder)
