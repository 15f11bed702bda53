"""What calibration tools write: YAML, JSON, OpenCV's XML, a ROS launch file, or NumPy's `.npz`."""

import io
import zipfile
from collections.abc import Mapping
from typing import Annotated, Any
from xml.etree import ElementTree

import numpy as np
from etils import epath
from pydantic import Field, FiniteFloat

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.documents import MAX_YAML_BYTES, parse, read_json, read_small, read_typed_yaml

_Row = Annotated[list[FiniteFloat], Field(max_length=16)]
_Rows = Annotated[list[_Row], Field(max_length=16)]


def read_entries(path: epath.Path) -> dict[str, Any]:
    """The file's entries by name. A launch file reads as the transform that it publishes."""
    suffix, content = path.suffix.lower(), io.BytesIO(read_small(path))
    if suffix not in (".npz", ".xml", ".launch"):
        document = read_json(path) if suffix == ".json" else read_typed_yaml(path)
        if not isinstance(document, dict):
            raise InputError(f"{path} holds no named entries.")
        return document
    with blaming(path, ValueError, EOFError, zipfile.BadZipFile, ElementTree.ParseError):
        if suffix == ".npz":
            if sum(member.file_size for member in zipfile.ZipFile(content).infolist()) > MAX_YAML_BYTES:
                raise InputError(f"larger than the limit of {MAX_YAML_BYTES} bytes")
            return {name: array.tolist() for name, array in np.lib.npyio.NpzFile(content).items()}
        root = ElementTree.parse(content).getroot()
        return _launched(root) if root.tag == "launch" else {child.tag: _stored(child) for child in root}


def numbers(name: str, entry: Any) -> np.ndarray:
    """FlatParams, from a list, a list of rows, or a matrix with its `data`."""
    entry = entry.get("data") if isinstance(entry, Mapping) else entry
    with blaming(name):
        nested = isinstance(entry, list) and bool(entry) and isinstance(entry[0], list)
        rows: Any = parse(_Rows, entry if nested else [entry])  # type: ignore[arg-type]
        if len(set(map(len, rows))) > 1:
            raise InputError("its rows differ in length.")
    return np.ravel(rows)


def _stored(element: ElementTree.Element) -> Any:
    words = element.findtext("data", element.text or "").split()
    return words[0] if len(words) == 1 else words


def _launched(root: ElementTree.Element) -> dict[str, Any]:
    nodes = [node for node in root.iter("node") if node.get("type") == "static_transform_publisher"]
    words = nodes[0].get("args", "").split() if len(nodes) == 1 else []
    if len(words) != 9:
        raise InputError(
            "it has to hold one static_transform_publisher, with x y z qx qy qz qw and two frames."
        )
    return {
        "header": {"frame_id": words[7]},
        "child_frame_id": words[8],
        "translation": words[:3],
        "quaternion_xyzw": words[3:7],
    }
