"""The base class of every validated, immutable record, and the reading of its fields from a YAML file."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tomoscope.core.errors import InputError
from tomoscope.core.parsing.validation_errors import format_validation_errors
from tomoscope.core.parsing.yaml_parser import YamlParser

MAX_YAML_BYTES = 4 * 2**20


class Record(BaseModel):
    """A frozen pydantic model. Its constructor, `parse` and `load` raise InputError for invalid fields."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    if not TYPE_CHECKING:  # type checkers derive each subclass's signature from its fields

        def __init__(self, /, **fields: Any) -> None:
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise _convert_error(error, type(self), fields, type(self).__name__) from None

        # Without this, pydantic calls __init__ for nested records too, and their errors lose their locations.
        __init__.__pydantic_base_init__ = True

    @model_validator(mode="before")
    @classmethod
    def _coerce_yaml_scalars(cls, fields: Any) -> Any:
        """Convert null to "" in optional string fields, and a boolean to its text in non-boolean fields."""
        if not isinstance(fields, dict):
            return fields
        string_fields, boolean_fields = _find_string_and_boolean_fields(cls)
        coerced_fields = dict(fields)
        for name, value in fields.items():
            if value is None and name in string_fields:
                coerced_fields[name] = ""
            elif isinstance(value, bool) and name not in boolean_fields:
                coerced_fields[name] = str(value).lower()
        return coerced_fields

    @classmethod
    def parse(cls, fields: Mapping[str, Any], source_name: str = "") -> Self:
        """Validate user input. `source_name` identifies it in the error message."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _convert_error(error, cls, fields, source_name) from None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read and validate a YAML file."""
        return cls.parse(read_yaml(path), str(path))

    def copy_with(self, **fields: Any) -> Self:
        """Return a validated copy with `fields` replaced."""
        return self.parse(dict(self) | fields)


def _convert_error(
    error: ValidationError, record_type: type[Record], fields: Mapping[str, Any], source_name: str
) -> InputError:
    message = format_validation_errors(error.errors(include_url=False), fields, _collect_field_names(record_type))
    return InputError(f"{source_name}: {message}." if source_name else f"{message}.")


def _walk_annotation(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _walk_annotation(argument)


@cache
def _find_string_and_boolean_fields(record_type: type[BaseModel]) -> tuple[set[str], set[str]]:
    fields = record_type.model_fields.items()
    string_fields = {name for name, field in fields if field.annotation is str and not field.is_required()}
    boolean_fields = {
        name
        for name, field in fields
        if any(
            nested_type is bool or nested_type is Any or isinstance(nested_type, bool)
            for nested_type in _walk_annotation(field.annotation)
        )
    }
    return string_fields, boolean_fields


def _collect_field_names(record_type: type[BaseModel], max_depth: int = 6) -> set[str]:
    """Return the field names of `record_type` and of the records nested in it."""
    names = set(record_type.model_fields)
    for field in record_type.model_fields.values():
        for nested_type in _walk_annotation(field.annotation):
            if max_depth and isinstance(nested_type, type) and issubclass(nested_type, Record):
                names |= _collect_field_names(nested_type, max_depth - 1)
    return names


def read_yaml(path: str | Path) -> dict[str, Any]:
    """Return the mapping in a single-document YAML file. `YamlParser` defines how scalars are converted."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
        if len(content) > MAX_YAML_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_YAML_BYTES >> 20} MB for a YAML file.")
        content = content.replace("\u00a0".encode(), b" ")  # text pasted from a web page has no-break spaces
        documents = YamlParser(str(path), content).parse_documents()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {str(error.strerror).lower()}.") from None
    except yaml.MarkedYAMLError as error:
        line_index = error.problem_mark.line if error.problem_mark else 0
        has_tab = any(b"\t" in line for line in content.splitlines()[line_index : line_index + 1])
        problem = "it has a tab, where YAML needs spaces" if has_tab else error.problem
        raise InputError(f"{path}, line {line_index + 1} is not valid YAML: {problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text: save it again as UTF-8.") from None
    if len(documents) > 1:
        raise InputError(f"{path} holds several YAML documents, separated by ---, where one is expected.")
    if not documents or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold 'name: value' lines.")
    return documents[0]
