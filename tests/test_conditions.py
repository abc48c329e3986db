import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightrope.nodes.conditions.parser import MOST_NESTING, parse_condition
from tightrope.schemas.errors import InputError
from tightrope.schemas.types import UNKNOWN
from tightrope.schemas.values import Record, type_of

VALUES = {
    "kind.best.0.score": 0.5,
    "größe-2.x": 3,
    "label": "it's a cat",
    "found": [Record(label="cat")],
    "names": ["cat", "dog"],
    "nothing": [],
    "skipped": None,
    "speech": np.array([[0.75]], np.float32),
    "row": np.arange(3),
    "notable": True,
}


def values_for(condition):
    return [VALUES[name] for name in condition.references]


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        ("kind.best.0.score > 0.1", True),
        ("-1e-3<kind.best.0.score<=.5", True),
        ("0 < größe-2.x < 3", False),
        ("größe-2.x>-4", True),
        ("true or false and false", True),
        ("(true or false) and false", False),
        ("not größe-2.x == 4", True),
        ("not not notable", True),
        (r"label == 'it\'s a cat'", True),
        ('label in ["dog", "it\'s a cat",]', True),
        ("'cat' in label and 'cow' not in names and 2 in row", True),
        ("label == 'found or true'", False),
        ("len(found) == 1 and\n len(row) == 3", True),
        ("found and not nothing and nothing == []", True),
        ("speech > 0.5 and speech in [0.75]", True),
        ("skipped == null and row != null", True),
        ("skipped or skipped < 1 or skipped >= 1 or len(skipped) > 0 or 1 in skipped", False),
    ],
)
def test_truth(text, truth):
    condition = parse_condition(text)
    condition.check([type_of(each) for each in values_for(condition)])
    condition.check([UNKNOWN] * len(condition.references))
    assert condition.holds(values_for(condition)) is truth


def test_references_are_unique_and_in_order():
    assert parse_condition("b.0 < a or len(c) > b.0 and 'd' == a").references == ("b.0", "a", "c")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "column 1; expected a reference"),
        ("a >", "column 4"),
        ("a = 1", "column 3.*=="),
        ("a && b", "column 3.*`and`"),
        ("best[0].score > 1", "column 5.*best.0.score"),
        ("a == 'cat", "column 6.*never closed"),
        ("a == \u201ccat\u201d", "straight quotes"),
        ("a + 1 > 2", "column 3.*arithmetic"),
        ("(a > 1", "expected `\\)`"),
        ("a in (1, 2)", "a list is written"),
        ("a in [1 2]", "column 9"),
        ("a > 0,5", "column 6"),
        ("open('file')", "only function is len"),
        ("a < (b < c) < d", "cannot be chained"),
        pytest.param("(" * 1000 + "a" + ")" * 1000, "32 deep", id="brackets"),
        pytest.param("not " * 1000 + "a", "32 deep", id="nots"),
        pytest.param("a or " * 1000 + "a", "the most is 4096", id="long"),
    ],
)
def test_malformed(text, message):
    with pytest.raises(ValueError, match=message):
        parse_condition(text)


def test_the_limits_themselves_work():
    assert parse_condition("(a and " * MOST_NESTING + "a" + ")" * MOST_NESTING).holds([1])
    assert not parse_condition("a or " * 800 + "a").holds([0])


@pytest.mark.parametrize(
    "text",
    ["label < 1", "label == 1", "row > 0", "row", "found > 0", "'cat' in found", "1 in notable", "len(notable) > 0"],
)
def test_what_can_never_work_is_found_by_check(text):
    condition = parse_condition(text)
    with pytest.raises(ValueError, match=f"`{condition.references[0]}` is"):
        condition.check([type_of(each) for each in values_for(condition)])


@pytest.mark.parametrize("text", ["label < 1", "row > 0", "not row", "1 in label", "len(notable) > 0"])
def test_values_that_cannot_be_compared_fail_the_item(text):
    condition = parse_condition(text)
    with pytest.raises(InputError, match=condition.references[0]):
        condition.holds(values_for(condition))


SIMPLE = st.lists(st.sampled_from(["a", "b", "1", "-2.5"]), min_size=1, max_size=3).flatmap(
    lambda operands: st.sampled_from([" < ", ">=", " == ", "!="]).map(lambda sign: sign.join(operands))
)
COMPOUND = st.recursive(
    SIMPLE,
    lambda inner: st.builds(
        str.format, st.sampled_from(["{} and {}", "{} or {}", "not {}", "({}) and {}", "not ({})"]), inner, inner
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(COMPOUND, st.fixed_dictionaries({"a": st.integers(-3, 3), "b": st.integers(-3, 3)}))
def test_precedence_is_pythons(text, numbers):
    condition = parse_condition(text)
    assert condition.holds([numbers[name] for name in condition.references]) == bool(eval(text, {}, numbers))
