import contextlib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tomoscope.core.errors import InputError
from tomoscope.core.record import Record, read_yaml


class Tube(Record):
    width_mm: float


class ExampleRecord(Record):
    animal: str = "unnamed"
    dose_ml: float = 1.0
    slots: int = 1
    cooled: bool = True
    tubes: str | tuple[Tube, ...] = ()


@pytest.fixture
def load_yaml(tmp_path):
    def write_and_read_yaml(text, reader=ExampleRecord.load):
        (tmp_path / "rack.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return reader(tmp_path / "rack.yaml")

    return write_and_read_yaml


@pytest.mark.parametrize(
    "name", ["007", "no", "On", "1.10", "1e3", "12:30", "2027-01-02", "0x1F", "1_000", "true", "42"]
)
def test_string_field_retains_its_source_text(load_yaml, name):
    assert load_yaml(f"animal: {name}").animal == name


@pytest.mark.parametrize(("text", "number"), [("1e-3", 0.001), ("010", 10), ("+2", 2), (".5", 0.5), ("'2.50'", 2.5)])
def test_numbers_are_decimal(load_yaml, text, number):
    assert load_yaml(f"dose_ml: {text}").dose_ml == number


def test_booleans_and_empty_values_are_coerced(load_yaml):
    assert load_yaml("cooled: no\nanimal:\nslots: 08") == ExampleRecord(cooled=False, animal="", slots=8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_read(load_yaml, encoding):
    assert load_yaml("animal: Müller\r\nslots: 2\r\n".encode(encoding)) == ExampleRecord(animal="Müller", slots=2)


def test_no_break_spaces_are_read_as_spaces(load_yaml):
    assert load_yaml("a:\n\u00a0\u00a0b:\u00a01", read_yaml) == {"a": {"b": 1}}


def test_anchors_and_merge_keys_are_resolved(load_yaml):
    assert load_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", read_yaml)["b"] == {"x": 1, "y": 3}


NESTED_ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("slots: 1\nslots: 2", "line 2: 'slots' is given twice"),
        ("dose_ml: 1,5", "dose_ml should be a number, not '1,5'"),
        ("dose_ml: true", "dose_ml should be a number"),
        ("dose_ml:", "dose_ml should be a number, not empty"),
        ("dose_ml: .nan", "dose_ml should be a number"),
        ("dose_ml: 1e999", "finite"),
        ("dose: 1", "dose is not a known setting (is dose_ml meant?)"),
        ("tubes: [{width_mm: 1}, {}]", "rack.yaml: tubes.1.width_mm is missing."),
        ("tubes:\n\t- 1", "tab"),
        ("slots: 1\n---\nslots: 2", "several YAML documents"),
        ("animal: !!python/object/apply:print [1]", "tags"),
        ("tubes: &loop [*loop]", "refers to nothing"),
        ("- 1", "'name: value' lines"),
        ("", "'name: value' lines"),
        pytest.param("animal: Müller".encode("cp1252"), "UTF-8", id="code page"),
        pytest.param(NESTED_ALIASES, "expands past the limit", id="alias bomb"),
        pytest.param("a: " + "[" * 100, "nested", id="deep"),
        pytest.param("#" * 2**23, "larger than the limit", id="huge"),
    ],
)
def test_invalid_file_raises_a_single_line_error(load_yaml, text, expected_message):
    with pytest.raises(InputError) as exception_info:
        load_yaml(text)
    assert expected_message in str(exception_info.value)
    assert "\n" not in str(exception_info.value)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(-1e9, 1e9) | st.text("abc :#-'", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(value=VALUES, random_text=st.text("ab: -[]{}&*!|>'\"\n\t1.<", max_size=30))
def test_pyyaml_output_round_trips_and_random_text_raises_only_input_error(tmp_path_factory, value, random_text):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump({"value": value}))
    assert read_yaml(path) == {"value": value}
    path.write_text(random_text)
    with contextlib.suppress(InputError):
        ExampleRecord.load(path)


def test_constructor_raises_input_error_with_the_nested_location():
    with pytest.raises(InputError, match=r"^ExampleRecord: tubes\.0\.width_mm should be a number, not 'wide'\.$"):
        ExampleRecord(tubes=[{"width_mm": "wide"}])
