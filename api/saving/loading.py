"""Opens a saved file as a Session."""

from typing import Any

import torch

from transroad.saving import archive
from transroad.saving.manifest import Malformed, Manifest
from transroad.saving.snapshot import Snapshot
from transroad.session import Session
from transroad.support.errors import Error
from transroad.support.utils.collector import collector_paused
from transroad.support.utils.files import PathLike, path_of


@collector_paused()
def load(path: PathLike, device: str | torch.device = "cpu", **options: Any) -> Session:
    """Opens what `session.save` has written, with any engine. Graphs are built when called."""
    session = Session(device, **options)
    try:
        _restore(session, path)
    except BaseException:
        session.close()
        raise
    return session


def _restore(session: Session, path: PathLike) -> None:
    with archive.opened(path) as (data, tensors):
        try:
            session.restore(Snapshot(Manifest.from_json(data), tensors), path_of(path).name)
        except Malformed as error:
            raise archive.altered(path, f"its manifest makes no sense ({error})") from None
        except archive.Altered:
            raise
        except Error as error:
            message = f"cannot load {path}: {error.message}"
            raise Error(message, where=error.where, hint=error.hint) from None
