import numpy as np
import pytest

from featurestream.errors import InputError
from featurestream.readers import ReadOptions, load
from tests.readers.example_table import FRAME, IDS

TABLE = "age,Lung Cancer,tag_a,tag_b\n30,1,0,1\n40,0,1,1\n50,1,1,0\n"
SPACE_DELIMITED = "1 2 \n3 4 \n5 6 \n"
TABLE_WITH_IDS = "id,a\nk1,10\nk2,20\nk3,30\nk4,40\n"


def test_ignored_column_is_not_type_checked(load_content):
    content = "n_1,n_2,a,n_y\n1,01/02/2024,1,0\n2,03/04/2024,2,1\noops,05/06/2024,3,0\n"
    dataset = load_content(content, "n_y", ignore=("N_*",))
    assert (dataset.features.names, dataset.target.columns.names) == (["a"], ["n_y"])
    with pytest.raises(InputError, match="no column named 'b'"):
        load_content(content, "n_y", ignore=("n_*", "b"))


def test_categorical_option_marks_numeric_codes(load_content):
    content = "zip,ward,a,y\n10,1,1,0\n20,2,2,1\n10,3b,3,0\n"
    features = load_content(content, "y", categorical=("zip", "ward")).features
    assert features.to_block().categorical.tolist() == [True, True, False]
    assert features.select_columns([2, 0]).to_block().categorical.tolist() == [False, True]


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        (["a|b", "a", "b", "a"], None, "2 labels"),
        (["a|b", "a", "b", "a"], "classes", "3 classes"),
        (['"1,2"', "1", "3", '"2,3"'], "labels", "3 labels"),
        (["1", "2", "1", "other"], "classes", "3 classes"),
        (["1", "2", "1", "2"], "number", "a number"),
    ],
)
def test_target_kind_option_overrides_inference(load_content, cells, kind, expected):
    rows = "".join(f"{row}.5,{cell}\n" for row, cell in enumerate(cells))
    assert load_content(f"a,y\n{rows}", "y", target_kind=kind).target.describe_kind() == expected


def test_sidecar_labels_apply_unless_target_is_specified(load_content, write_file):
    write_file("set.labels", "1\n-1\n1\n")
    dataset = load_content(SPACE_DELIMITED, name="set.data")
    assert dataset.features.to_block().values.tolist() == [[1, 3, 5], [2, 4, 6]]
    assert dataset.target.columns.values.tolist() == [[1, -1, 1]]
    assert load_content(SPACE_DELIMITED, "x1", name="set.data").target.columns.values.tolist() == [
        [2, 4, 6]
    ]


def test_target_pattern_selects_from_label_file(load_content, write_file):
    target = load_content(SPACE_DELIMITED, "tag_a", labels=write_file("labels.csv", TABLE)).target
    assert target.columns.values.tolist() == [[0, 1, 1]]


def test_label_count_mismatch_is_rejected(load_content, write_file):
    with pytest.raises(InputError, match="3 rows, but there are labels for 2"):
        load_content(SPACE_DELIMITED, labels=write_file("y.txt", "1\n0\n"))


def test_missing_label_file_is_rejected(load_content, tmp_path):
    with pytest.raises(InputError, match=r"absent\.txt: no such file"):
        load_content(SPACE_DELIMITED, labels=tmp_path / "absent.txt")


def test_unselected_mulan_label_is_not_a_feature(load_content, write_file):
    labels = write_file(
        "l.xml", '<labels><label name="tag_a"><label name="tag_b"/></label></labels>'
    )
    dataset = load_content(TABLE, "tag_b", labels=labels)
    assert dataset.features.names == ["age", "Lung Cancer"]
    assert dataset.target.columns.names == ["tag_b"]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        ("<labels>", "not well-formed"),
        ("<labels/>", "no <label"),
        ('<labels><label name="tag_c"/></labels>', "no column named 'tag_c'"),
    ],
)
def test_invalid_mulan_xml_is_rejected(load_content, write_file, xml, message):
    with pytest.raises(InputError, match=rf"l\.xml: .*{message}"):
        load_content(TABLE, labels=write_file("l.xml", xml))


@pytest.mark.parametrize(
    ("table", "labels"),
    [
        (TABLE_WITH_IDS, "y,ID\n1,k3\n0,k1\n1,k4\n0,k2\n"),
        (TABLE_WITH_IDS, "patient,y\nk3,1\nk1,0\nk4,1\nk2,0\n"),
        (TABLE_WITH_IDS, "k3 1\nk1 0\nk4 1\nk2 0\n"),
        ("a,id\n10,7\n20,5\n30,9\n40,6\n", "id,y\n5,0\n6,1\n7,0\n9,1\n"),
        (",a\n3,10\n0,20\n2,30\n1,40\n", ",y\n0,0\n1,1\n2,1\n3,0\n"),
        (",a\n0,10\n1,20\n2,30\n3,40\n", ",y\n1,0\n2,0\n3,1\n4,1\n"),
    ],
)
def test_rows_are_joined_by_id(load_content, write_file, table, labels):
    dataset = load_content(table, labels=write_file("y.csv", labels))
    assert dataset.features.to_arrow().to_pydict() == {"a": [10, 20, 30, 40]}
    assert dataset.target.columns.values.tolist() == [[0, 0, 1, 1]]


def test_unmatched_ids_are_reported(load_content, write_file):
    dataset = load_content(
        TABLE_WITH_IDS, labels=write_file("y.csv", "id,y\nk3,1\nk9,0\nk4,1\nk1,0\n")
    )
    np.testing.assert_array_equal(dataset.target.columns.values, [[0, np.nan, 1, 1]])
    assert dataset.notes[1:] == (
        "Rows with no label, excluded (1): 'k2'",
        "Labels with no row (1): 'k9'",
    )


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("id,y\np1,0\np2,1\np3,0\np4,1\n", "no row ID is in both files.*'k1'.*'p1'"),
        ("id,y\nk1,0\nk2,1\nk3,0\nk1,1\n", "rows 1 and 4 of the labels both have the ID 'k1'"),
    ],
)
def test_disjoint_or_duplicate_ids_are_rejected(load_content, write_file, labels, message):
    with pytest.raises(InputError, match=message):
        load_content(TABLE_WITH_IDS, labels=write_file("y.csv", labels))


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
@pytest.mark.parametrize("id_position", [0, 2, 5])
@pytest.mark.parametrize("labels_index", [False, True])
def test_id_columns_are_detected_by_value(csv_path, ids, id_position, labels_index):
    features = FRAME.drop(columns="Outcome")
    features.insert(id_position, "id", ids)
    features.to_csv(csv_path, index=False)
    labels = FRAME[["Outcome"]].set_axis(ids).sample(frac=1, random_state=0)
    labels.to_csv(csv_path.with_name("y.csv"), index_label="" if labels_index else "sample")
    dataset = load(str(csv_path), ReadOptions(labels=csv_path.with_name("y.csv")))
    assert list(dataset.features.names) == [*"abcd", "town"]
    assert dataset.labels.to_arrow().column(0).to_pylist() == FRAME["Outcome"].tolist()


def test_named_parquet_index_provides_ids(tmp_path):
    frame = FRAME.set_axis(IDS["text"]).rename_axis("id")
    frame.drop(columns="Outcome").to_parquet(tmp_path / "x.parquet")
    frame["Outcome"][::-1].to_csv(tmp_path / "y.csv", index_label="sample")
    dataset = load(str(tmp_path / "x.parquet"), ReadOptions(labels=tmp_path / "y.csv"))
    assert dataset.labels.to_arrow().column(0).to_pylist() == FRAME["Outcome"].tolist()


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_positional_join_is_reported(csv_path, ids):
    FRAME["Outcome"].set_axis(ids).to_csv(csv_path.with_name("y.csv"), index_label="sample")
    options = ReadOptions(("Outcome",), labels=csv_path.with_name("y.csv"))
    (note,) = load(str(csv_path), options).notes
    assert "paired in order" in note
