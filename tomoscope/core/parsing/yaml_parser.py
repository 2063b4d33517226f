"""Builds plain Python values from YAML parser events, with a strict scalar schema and size limits."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import yaml

from tomoscope.core.errors import InputError

MAX_YAML_VALUES, MAX_YAML_DEPTH = 200_000, 32
_CHARACTERS_PER_VALUE = 100  # a long scalar counts as several values
_INTEGER_PATTERN = re.compile(r"-?(0|[1-9][0-9]{0,99})")
_FLOAT_PATTERN = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_STANDARD_TAG_PATTERN = re.compile(r"tag:yaml.org,2002:(str|int|float|bool|null|map|seq)")
_KEYWORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


class _FloatLiteral(float):
    """A float that retains its source text, so that `animal: 1.10` is not coerced to the string "1.1"."""

    text: str

    def __str__(self) -> str:
        return self.text


class YamlParser:
    """A parser without the implicit conversions of YAML 1.1.

    Only decimal numbers, true, false and null are converted: 1e-3 is a float, while 007, 12:30, no and 2027-01-02 are
    strings. A duplicate key is an error, and an alias counts towards MAX_YAML_VALUES at its expanded size.
    """

    def __init__(self, source_name: str, content: bytes) -> None:
        self._source_name = source_name
        self._events = yaml.parse(content, Loader=yaml.CSafeLoader)
        self._anchors: dict[str, tuple[Any, int]] = {}  # each anchor's value and expanded size
        self._value_count = 0

    def parse_documents(self) -> list[Any]:
        """Return the root value of each non-empty document."""
        root_events = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        return [document for event in root_events if (document := self._parse_node(event, 0)) is not None]

    def _parse_node(self, event: Any, depth: int) -> Any:
        initial_count, size = self._value_count, 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._build_error(event, f"*{event.anchor} refers to nothing above it; put quotes around text")
            value, size = self._anchors[event.anchor]
        elif depth > MAX_YAML_DEPTH:
            raise self._build_error(event, f"values are nested past the limit of {MAX_YAML_DEPTH} levels")
        elif event.tag and not _STANDARD_TAG_PATTERN.fullmatch(event.tag):
            raise self._build_error(event, "tags, which start with !, are not supported; put quotes around text")
        elif isinstance(event, yaml.ScalarEvent):
            size += len(event.value) // _CHARACTERS_PER_VALUE
            is_string = event.style or (event.tag or "").endswith("str")
            value = event.value if is_string else _parse_plain_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._parse_node(item, depth + 1) for item in self._iterate_children()]
        else:
            value = self._parse_mapping(depth + 1)
        self._value_count += size
        if self._value_count > MAX_YAML_VALUES:
            raise self._build_error(event, f"the file expands past the limit of {MAX_YAML_VALUES:,} values")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = value, self._value_count - initial_count
        return value

    def _iterate_children(self) -> Iterator[Any]:
        return takewhile(lambda event: not isinstance(event, yaml.CollectionEndEvent), self._events)

    def _parse_mapping(self, depth: int) -> dict[str, Any]:
        merged_entries: dict[str, Any] = {}
        explicit_entries: dict[str, Any] = {}
        for key_event in self._iterate_children():
            if not isinstance(key_event, yaml.ScalarEvent):
                raise self._build_error(key_event, "a key must be plain text")
            key = key_event.value.strip()
            value = self._parse_node(next(self._events), depth)
            if key in explicit_entries:
                raise self._build_error(key_event, f"{key[:60]!r} is given twice")
            sources = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(source, dict) for source in sources):
                merged_entries.update(item for source in reversed(sources) for item in source.items())
            else:
                explicit_entries[key] = value
        return merged_entries | explicit_entries

    def _build_error(self, event: Any, problem: str) -> InputError:
        return InputError(f"{self._source_name}, line {event.start_mark.line + 1}: {problem}.")


def _parse_plain_scalar(text: str) -> Any:
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    if _INTEGER_PATTERN.fullmatch(text):
        return int(text)
    if not _FLOAT_PATTERN.fullmatch(text):
        return text
    number = _FloatLiteral(text)
    number.text = text
    return float(text) if repr(number) == text else number
