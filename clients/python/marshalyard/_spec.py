"""Builds a `TaskSpec` from keyword arguments, which have the names and the shapes of a spec file's fields."""

import difflib
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, cast

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from ._connection import Connection
from ._errors import InvalidArgument
from .v1.spec_pb2 import Resources, TaskSpec

_CODE_ID_PREFIX = "sha256:"


class JobOrSweep:
    """A job or a sweep, which a spec can name in `after`, `inputs` or `parent`."""

    id: str

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobOrSweep) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _to_plain(value: Any) -> Any:
    """Converts jobs, paths, durations, NumPy's numbers and any kind of list to what JSON can hold."""
    match value:
        case None | bool() | str():
            return value
        case JobOrSweep():
            return value.id
        case os.PathLike():
            return os.fspath(value)
        case timedelta():
            return f"{round(value.total_seconds())}s"
        case numbers.Integral():
            return int(value)
        case numbers.Real():
            return float(value)
        case Mapping():
            return {str(key): _to_plain(item) for key, item in value.items()}
        case _:
            return [_to_plain(item) for item in value] if _is_list(value) else value


def _check_mapping(value: object, path: str) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise InvalidArgument(path, f"must be a dict, and is {value!r}")
    return value


def _convert_item(field: FieldDescriptor, value: object, path: str) -> object:
    """Converts one value of `field` to protobuf's JSON form."""
    if field.message_type is None:
        is_number = isinstance(value, int | float)
        if field.type == FieldDescriptor.TYPE_STRING and is_number:
            return str(value).lower()
        if not is_number and not isinstance(value, str):
            raise InvalidArgument(path, f"must be a text or a number, and is {value!r}")
        return value
    if field.message_type.full_name.startswith("google.protobuf."):
        return value
    return _convert_message(field.message_type, _check_mapping(value, path), f"{path}.")


def _convert_field(field: FieldDescriptor, value: object, path: str) -> object:
    if field.message_type is not None and field.message_type.GetOptions().map_entry:
        item_field = field.message_type.fields_by_name["value"]
        items = _check_mapping(value, path).items()
        return {key: _convert_item(item_field, item, f"{path}.{key}") for key, item in items}
    # Every field of a spec that is neither a map nor a list is optional.
    if field.has_presence:
        return _convert_item(field, value, path)
    if not isinstance(value, list):
        raise InvalidArgument(path, f"must be a list, and is {value!r}")
    return [_convert_item(field, item, f"{path}[{index}]") for index, item in enumerate(value)]


def _convert_message(message: Descriptor, values: Mapping[str, object], prefix: str) -> dict[str, object]:
    converted = {}
    for name, value in values.items():
        if name not in message.fields_by_name:
            similar = difflib.get_close_matches(name, list(message.fields_by_name), n=1)
            hint = f"; did you mean {similar[0]}?" if similar else ""
            raise InvalidArgument(prefix + name, f"there is no such field{hint}")
        if value is not None:
            converted[name] = _convert_field(message.fields_by_name[name], value, prefix + name)
    return converted


def parse_spec(fields: Mapping[str, object]) -> TaskSpec:
    """Converts keyword arguments to a spec. A field of `resources`, such as `gpus`, may stand by itself."""
    values = _to_plain(fields)
    for name in values.keys() & Resources.DESCRIPTOR.fields_by_name.keys():
        values["resources"] = {**_check_mapping(values.get("resources", {}), "resources"), name: values.pop(name)}

    spec = TaskSpec()
    for name, value in _convert_message(cast(Descriptor, TaskSpec.DESCRIPTOR), values, "").items():
        try:
            json_format.ParseDict({name: value}, spec)
        except json_format.ParseError as error:
            raise InvalidArgument(name, str(error)) from None
    return spec


def upload_code(connection: Connection, spec: TaskSpec, more_folders: Sequence[str] = ()) -> None:
    """Uploads the folder that `spec.code` names together with `more_folders`, and puts the upload's id in `spec`."""
    if spec.code.startswith(_CODE_ID_PREFIX):
        if more_folders:
            raise InvalidArgument("code", "must be a folder here, and not the id of an upload")
        return
    folders = [os.path.expanduser(spec.code), *more_folders] if spec.HasField("code") else more_folders
    if folders:
        uploaded = connection.upload(folders)
        if not spec.HasField("code"):
            uploaded.ClearField("git")
        spec.MergeFrom(uploaded)
