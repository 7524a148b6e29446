"""Transposition of tables that have one feature per row."""

import pandas as pd
import pytest

from featurestream.errors import InputError
from featurestream.readers import ReadOptions, load

VALUES = {"TP53": [1.5, 2, 3, 4], "EGFR": [5, 6, 7, 8]}
ROWS = "TP53,1.5,2,3,4\nEGFR,5,6,7,8\n"


@pytest.mark.parametrize("header", ["gene,", ",", "", "Expression by sample\n\ngene,"])
def test_transposed_table_is_joined_to_labels(load_content, write_file, header):
    labels = write_file("y.csv", "sample,y\ns4,1\ns2,0\ns1,0\ns3,1\n")
    dataset = load_content(f"{header}s1,s2,s3,s4\n{ROWS}", labels=labels, transpose=True)
    assert dataset.features.to_arrow().to_pydict() == VALUES
    assert dataset.target.columns.values.tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize("header", ["gene,s1,s2,s3,s4\n", ""])
def test_transposed_table_with_a_class_row(load_content, header):
    dataset = load_content(f"{header}class,ill,well,ill,well\n{ROWS}", "class", transpose=True)
    assert dataset.features.to_arrow().to_pydict() == VALUES
    assert dataset.labels.to_arrow()["class"].to_pylist() == ["ill", "well"] * 2


@pytest.mark.parametrize(
    ("last_row", "message"),
    [
        ("y,0,1,oops,1", "row 4 of the transposed table: column 'y' contains numbers"),
        ("y,0,1,0", "line 4: the table has 5 columns, but this row has 4"),
    ],
)
def test_transposed_table_error_reports_location(load_content, last_row, message):
    with pytest.raises(InputError, match=message):
        load_content(f"gene,s1,s2,s3,s4\n{ROWS}{last_row}\n", "y", transpose=True)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_totals_are_rejected(tmp_path, suffix):
    def load_frame(frame, **options):
        path = tmp_path / f"genes.{suffix}"
        getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(path)
        return load(str(path), ReadOptions(("y",), transpose=True, **options))

    genes = pd.DataFrame({"y": [0, 1, 0, 1]} | VALUES, ["s1", "s2", "s3", "s4"]).T
    with pytest.raises(InputError, match="the last column, 'Total', contains totals"):
        load_frame(genes.assign(Total=genes.sum(axis=1)))
    genes.loc["Total"] = genes[1:].sum()
    with pytest.raises(InputError, match="the last row, 'Total', contains totals"):
        load_frame(genes)
    assert load_frame(genes, ignore=("total",)).features.to_arrow().to_pydict() == VALUES


def test_label_count_equal_to_column_count_suggests_transpose(load_content, write_file):
    with pytest.raises(InputError, match=r"2 rows, but there are labels for 4.*pass --transpose"):
        load_content(f"gene,s1,s2,s3,s4\n{ROWS}", labels=write_file("y.txt", "0\n1\n0\n1\n"))


def test_label_ids_equal_to_column_names_suggest_transpose(load_content, write_file):
    labels = write_file("y.csv", "id,y\ns1,0\ns2,1\ns3,0\ns4,1\n")
    with pytest.raises(InputError, match="pass --transpose"):
        load_content(f"gene,s1,s2,s3,s4\n{ROWS}MYC,1,2,3,4\n", labels=labels)
