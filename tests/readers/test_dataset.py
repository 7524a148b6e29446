import pytest

from featurestream.errors import InputError

TABLE = "age,Lung Cancer,tag_a,tag_b\n30,1,0,1\n40,0,1,1\n50,1,1,0\n"


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["Lung Cancer"], ["Lung Cancer"]),
        ([" lung cancer "], ["Lung Cancer"]),
        (["TAG_*"], ["tag_a", "tag_b"]),
        (["tag_b", "tag_a", "last"], ["tag_a", "tag_b"]),
        (["first"], ["age"]),
    ],
)
def test_target_patterns_match_columns(load_content, patterns, names):
    dataset = load_content(TABLE, *patterns)
    assert dataset.target.columns.names == names
    assert sorted([*dataset.features.names, *names]) == ["Lung Cancer", "age", "tag_a", "tag_b"]
    assert dataset.test is None


@pytest.mark.parametrize("name", ["last", "mass [kg]"])
def test_exact_name_takes_precedence_over_keyword_and_glob(load_content, name):
    assert load_content(f"{name},mass k\n0,1\n1,2\n", name).features.names == ["mass k"]


def test_unnamed_columns_are_numbered_by_file_position(load_content):
    assert load_content("5,0,7\n6,1,8\n", "x1").features.to_arrow().to_pydict() == {
        "x0": [5, 6],
        "x2": [7, 8],
    }


@pytest.mark.parametrize(
    ("content", "patterns", "message"),
    [
        (TABLE, [], "pass --target.*'tag_b'"),
        (TABLE, ["lung_canser"], "no column named 'lung_canser'; did you mean 'Lung Cancer'"),
        (TABLE, ["z*"], "the columns are 'age'"),
        ("Ab,aB,c\n1,2,3\n", ["ab"], "is ambiguous: it matches 'Ab', 'aB'"),
        ("a,b\n1,0\n0,1\n", ["*"], "no columns besides the target"),
    ],
)
def test_invalid_target_pattern_is_rejected(load_content, content, patterns, message):
    with pytest.raises(InputError, match=message):
        load_content(content, *patterns)
