"""A JSON file of text, numbers and tensors, with a version and a checksum."""

from __future__ import annotations

import base64
import hashlib
import json
import math
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

FORMAT, VERSION = "pn_torch.result", 1

# A larger array is in base64, which is half the size and many times quicker to read.
_LISTED = 1024

# What a file is shows within so many bytes of its ends, so a wrong one is never read whole.
_END = 1024


def write(path: Path, content: dict[str, Any]) -> None:
    """Put a whole file at ``path``, or else leave what is there."""
    # Renaming would replace even a device, or a file that is protected.
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise OSError(f"{path} is read-only, or is not a file. Use another path.")
    if path.exists() and _is_journal(_ends(path)):
        raise ValueError(f"{path} is a study's journal, which was left as it is. Use another path.")
    body = _plain(content)
    whole = {"format": FORMAT, "version": VERSION, "checksum": _checksum(body), "result": body}
    target = path.resolve()  # so that a link stays one
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(json.dumps(whole, allow_nan=False).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if draft.exists():
            draft.unlink()


def read(path: Path) -> dict[str, Any]:
    """What :func:`write` was given, with lists for tuples and float64 tensors for arrays."""
    if _is_journal(ends := _ends(path)):
        raise ValueError(
            f"{path} is a study's journal, not a saved result. Open it with "
            "pn.Study(measure, path=path), whose result() can be saved."
        )
    if f'"{FORMAT}"' not in ends:
        raise ValueError(
            f"{path} was not written by result.save, or its start is damaged. "
            "pn.load reads no pickle, model or table."
        )
    try:
        whole = json.loads(path.read_bytes())
        # A newer format may define its checksum otherwise.
        newer = float(whole["version"]) > VERSION
        if not newer and whole["checksum"] != _checksum(whole["result"]):
            raise ValueError("its checksum is wrong, as after an edit")
        content = {} if newer else _restored(whole["result"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise _damaged(path, error) from error
    if newer:
        raise ValueError(
            f"{path} has format version {whole['version']}, which is newer than this pn_torch "
            f"reads ({VERSION}). Upgrade pn_torch."
        )
    return content


def _damaged(path: Path, error: Exception) -> ValueError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"it is cut short or is not JSON ({error})"
    return ValueError(f"{path} is damaged: {cause}. The file was left as it is.")


def _ends(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(_END)
        file.seek(max(path.stat().st_size - _END, 0))
        return (head + file.read(_END)).decode(json.detect_encoding(head), "replace")


def _is_journal(text: str) -> bool:
    return text.lstrip().startswith('{"format":"pn_torch.study"')


def _checksum(body: Any) -> str:
    """That of the content, whatever its layout, its encoding or the order of its keys."""
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(item: Any) -> Any:
    """``item`` in JSON's own types, which have no array and no infinity."""
    if isinstance(item, Tensor | np.ndarray):
        array = np.asarray(item.detach().cpu() if isinstance(item, Tensor) else item, "<f8")
        if array.size > _LISTED:
            return {
                "shape": list(array.shape),
                "base64": base64.b64encode(array.tobytes()).decode(),
            }
        values = [x if math.isfinite(x) else str(x) for x in array.flatten().tolist()]
        return {"shape": list(array.shape), "array": values}
    if isinstance(item, dict):
        return {str(key): _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_plain, item))
    item = item.item() if isinstance(item, np.generic) else item
    return {"float": str(item)} if isinstance(item, float) and not math.isfinite(item) else item


def _restored(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(_restored, item))
    if not isinstance(item, dict):
        return item
    if "float" in item:
        return float(item["float"])
    if "array" in item or "base64" in item:
        values = item["array"] if "array" in item else _decoded(item["base64"])
        return torch.from_numpy(np.array(values, np.float64).reshape(item["shape"]))
    return {key: _restored(value) for key, value in item.items()}


def _decoded(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f8")
