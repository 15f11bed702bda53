"""Reading and writing JSON and YAML as typed dataclasses, with errors that name the file and the field."""

import dataclasses
import functools
import hashlib
import json
import types
import typing
import unicodedata
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import pydantic
import yaml
from etils import epath

from pmvla_jax.errors import InputError, blaming, unknown

T = TypeVar("T")
MAX_YAML_BYTES = 1 << 20


def read_json(path: epath.Path) -> Any:
    with blaming(path, OSError, ValueError, RecursionError):
        return json.loads(path.read_bytes())


def read_json_lines(path: epath.Path) -> Iterator[tuple[int, Any]]:
    """Each value with its line number, skipping blank lines."""
    with blaming(path, OSError), path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                with blaming(f"line {number}", ValueError, RecursionError):
                    value = json.loads(line)
                yield number, value


def read_small(path: epath.Path) -> bytes:
    with blaming(path, OSError):
        if path.stat().length > MAX_YAML_BYTES:
            raise InputError(f"larger than the limit of {MAX_YAML_BYTES} bytes")
        return path.read_bytes()


def read_yaml(path: epath.Path) -> Any:
    content = read_small(path)
    with blaming(path, yaml.YAMLError, RecursionError):
        return yaml.safe_load(content)


def read_typed_yaml(path: epath.Path) -> Any:
    """The first document of a file that people edit, for `parse` to convert."""
    content = read_small(path).replace(b"%YAML:", b"#YAML:", 1)  # OpenCV's first line is not YAML.
    content = content.replace("\N{NO-BREAK SPACE}".encode(), b" ")  # As copied from a web page.
    with blaming(path, yaml.YAMLError, RecursionError):
        try:
            return next(yaml.load_all(content, _TextLoader), None)
        except yaml.reader.ReaderError as error:
            raise InputError(f"byte {error.position} is not UTF-8 text. Save the file as UTF-8.") from error


class _TextLoader(yaml.SafeLoader):
    """Values stay text, where YAML would read 010 as 8 and `no` as false. A repeated key is an error."""

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return unicodedata.normalize("NFC", self.construct_scalar(node))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise InputError(f"line {key.start_mark.line + 1} gives {key.value!r} a second time")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("str", "int", "float", "bool", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _TextLoader.construct_text)
_TextLoader.add_multi_constructor(
    "tag:yaml.org,2002:opencv-", lambda loader, _, node: loader.construct_yaml_map(node)
)


def file_digest(path: epath.Path) -> str:
    with blaming(path, OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]  # type: ignore[arg-type]


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False, default=dataclasses.asdict) + "\n").encode()


def write_atomically(path: epath.Path, content: bytes) -> None:
    """A reader finds the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def parse(kind: type[T], value: Any) -> T:
    """Builds `kind` from plain data, converting types. Keys that it lacks are ignored."""
    try:
        return _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        message = first["msg"].removeprefix("Value error, ")
        given = f" (got {first['input']!r})" if isinstance(first["input"], str | int | float) else ""
        raise InputError(f"{where + ': ' if where else ''}{message}{given}") from None


def parse_strictly(kind: type[T], value: Any) -> T:
    """Like `parse`, for what people type: refuses NaN, and an unknown key with the nearest right one."""
    _refuse_slips(kind, value, "")
    return parse(kind, value)


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(kind)


_fields: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _refuse_slips(kind: Any, value: Any, prefix: str) -> None:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is float and str(value).lower().strip(" +-.") in ("nan", "inf", "infinity"):
        raise InputError(f"{prefix.rstrip('.')}: has to be a finite number (got {value!r})")
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            _refuse_slips(option, value, prefix)
    elif origin is dict and isinstance(value, Mapping):
        for key, item in value.items():
            _refuse_slips(arguments[1], item, f"{prefix}{key}.")
    elif origin is tuple and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _refuse_slips(arguments[0], item, f"{prefix}{index}.")
    elif dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        fields = _fields(kind)
        for key, item in value.items():
            if key not in fields:
                typed = f"{prefix}{key}"
                while isinstance(item, Mapping) and len(item) == 1:
                    ((inner, item),) = item.items()
                    typed += f".{inner}"
                raise unknown("key", typed, _keys(kind, prefix))
            _refuse_slips(fields[key], item, f"{prefix}{key}.")


def _keys(kind: Any, prefix: str) -> Iterator[str]:
    for name, field in _fields(kind).items():
        yield prefix + name
        if dataclasses.is_dataclass(field):
            yield from _keys(field, f"{prefix}{name}.")
