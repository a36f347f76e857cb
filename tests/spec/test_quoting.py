import pytest

from batchyard.launch.compose.overrides import parse_override
from batchyard.spec.quoting import override_value, quoted

TEXTS = ["a,b", "null", "1e3", "4bit", "run:a@2", "it's", 'a "b"', "ends\\", "a\\'b", 'a\\"b', "a\\\n", "č", ""]


def read(key, text):
    (value,) = parse_override(f"{key}={text}", {}).values()
    return value


@pytest.mark.parametrize("write", [quoted, override_value])
def test_text_is_read_back_unchanged(write):
    assert [read("data.path", write(text)) for text in TEXTS] == TEXTS


def test_lists_and_mappings_are_read_back_unchanged():
    value = {"texts": TEXTS, "rate": 1e-6, "steps": 3, "on": True, "none": None, "inner": {"path": "/a/b:c"}}
    assert read("params.all", override_value(value)) == value
