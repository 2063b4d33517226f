"""Formats pydantic's validation errors as one sentence."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from pydantic_core import ErrorDetails

_MAX_ERRORS_READ, _MAX_ERRORS_REPORTED = 200, 8
_MAX_VALUE_LENGTH = 60

# By pydantic's error type. Each template is formatted with the error's context.
_REQUIREMENTS = {
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "should be a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "should be a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "should be true or false"),
    **dict.fromkeys(("tuple_type", "list_type"), "should be a list"),
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "should be 'name: value' lines"),
    **dict.fromkeys(("datetime_type", "datetime_parsing", "datetime_from_date_parsing"), "should be a date"),
    "string_type": "should be text",
    "path_type": "should be a path",
    "finite_number": "should be a finite number",
    "literal_error": "should be {expected}",
    "greater_than": "should be greater than {gt:.12g}",
    "greater_than_equal": "should be greater than or equal to {ge:.12g}",
    "less_than": "should be less than {lt:.12g}",
    "less_than_equal": "should be less than or equal to {le:.12g}",
    "too_short": "should have at least {min_length} item(s)",
    "too_long": "should have at most {max_length} item(s)",
    "string_too_short": "should have at least {min_length} character(s)",
    "string_too_long": "should have at most {max_length} character(s)",
}

type _Location = tuple[str, ...]


def format_validation_errors(errors: list[ErrorDetails], fields: Any, known_names: Collection[str]) -> str:
    """Return one clause for each invalid value in `fields`. `known_names` supply suggestions for unknown keys."""
    errors_by_location: dict[_Location, list[ErrorDetails]] = {}
    for error in errors[:_MAX_ERRORS_READ]:
        if error["type"] != "default_factory_not_called":  # only a consequence of another error
            errors_by_location.setdefault(_get_location(error, fields), []).append(error)
    # A value that matches no member of a union fails them all; a nested error identifies the intended member.
    clauses = [
        _format_clause(location, location_errors, known_names)
        for location, location_errors in errors_by_location.items()
        if not any(_is_parent(location, other_location) for other_location in errors_by_location)
    ]
    if len(clauses) > _MAX_ERRORS_REPORTED:
        clauses[_MAX_ERRORS_REPORTED:] = [f"and {len(clauses) - _MAX_ERRORS_REPORTED} more"]
    return "; ".join(clauses)


def _is_parent(location: _Location, other_location: _Location) -> bool:
    return 0 < len(location) < len(other_location) and other_location[: len(location)] == location


def _get_location(error: ErrorDetails, value: Any) -> _Location:
    """Return the keys and indices that lead to the error in the input, without pydantic's names for union members."""
    location = []
    for key in error["loc"]:
        is_index = isinstance(value, list | tuple) and isinstance(key, int) and key < len(value)
        if is_index or (isinstance(value, Mapping) and key in value):
            location.append(" ".join(str(key).split())[:_MAX_VALUE_LENGTH])
            value = value[key]
    if error["type"] == "missing":
        location.append(str(error["loc"][-1]))
    return tuple(location)


def _format_clause(location: _Location, errors: list[ErrorDetails], known_names: Collection[str]) -> str:
    problems = dict.fromkeys(_describe_problem(error, known_names) for error in errors)
    clause = ".".join(location) + " or".join(problems)
    value = errors[-1]["input"]
    if errors[-1]["type"] in _REQUIREMENTS and not isinstance(value, Mapping | list | tuple):
        clause += ", not empty" if value is None else f", not {str(value)[:_MAX_VALUE_LENGTH]!r}"
    if location:
        return clause
    return f"it{clause}" if errors[0]["type"] in _REQUIREMENTS else clause.removeprefix(": ")


def _describe_problem(error: ErrorDetails, known_names: Collection[str]) -> str:
    """Return the text that follows the location, with its leading separator."""
    context = error.get("ctx", {})
    match error["type"]:
        case "missing":
            return " is missing"
        case "extra_forbidden":
            name = str(error["loc"][-1])
            suggestions = get_close_matches(name.lower(), set(known_names) - {name}, 1)
            return " is not a known setting" + (f" (is {suggestions[0]} meant?)" if suggestions else "")
        case error_type if error_type in _REQUIREMENTS:
            return " " + _REQUIREMENTS[error_type].format(**context)
        case error_type:
            message = str(context["error"]) if error_type == "value_error" else error["msg"]
            return ": " + " ".join(message.split()).removesuffix(".")
