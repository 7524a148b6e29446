import numpy as np
import pytest

from featurestream.readers import ReadOptions, load


@pytest.mark.parametrize(
    ("file", "targets", "row_count", "feature_count", "target", "test_row_count"),
    [
        ("single/arcene.data", (), 100, 10_000, "2 classes", None),
        ("single/sylva.data", (), 1308, 216, "2 classes", None),
        ("single/ionosphere.data", ("x34",), 351, 34, "2 classes", None),
        ("single/lucas0.csv", ("lung_cancer",), 2000, 11, "2 classes", None),
        ("single/cina0.mat", (), 16_033, 132, "2 classes", None),
        ("single/colon.mat", (), 62, 2000, "2 classes", None),
        ("single/prostate.mat", (), 102, 5966, "2 classes", None),
        ("multi/business.mat", (), 2000, 438, "30 labels", 3000),
        ("multi/birds-train.arff", (), 322, 260, "19 labels", 323),
        ("multi/scene-train.arff", (), 1211, 294, "6 labels", 1196),
        ("formats/flags-train.arff", (), 129, 19, "7 labels", 65),
        ("formats/medical-train.arff", (), 333, 1449, "45 labels", 645),
        ("formats/emotions-train.arff", (), 391, 72, "6 labels", 202),
        ("formats/Music.arff", (), 592, 71, "6 labels", None),
        ("formats/heart_scale", (), 270, 13, "2 classes", None),
        ("formats/mushrooms", (), 8124, 112, "2 classes", None),
        ("logs/BGL_2k.log_structured.csv", ("Label",), 2000, 12, "13 classes", None),
        ("sensors/cmapss/train_FD001.txt", ("x1",), 20_631, 25, "a number", None),
        ("networks/alarm.txt", ("last",), 5000, 36, "2 classes", None),
        ("networks/child.csv", ("19",), 5000, 19, "2 classes", None),
        ("sensors/secom/secom_subset.csv", ("y",), 392, 590, "2 classes", None),
        ("sensors/tep/d01.dat", ("last",), 480, 51, "a number", None),
    ],
)
def test_shapes_match_published_values(
    public_data, file, targets, row_count, feature_count, target, test_row_count
):
    dataset = load(str(public_data / file), ReadOptions(targets))
    assert dataset.features.to_block().values.shape == (feature_count, row_count)
    assert dataset.target.describe_kind() == target
    assert (dataset.test and dataset.test.features.row_count) == test_row_count


def test_transposed_table_matches_loadtxt(public_data):
    path = public_data / "sensors/tep/d00.dat"
    features = load(str(path), ReadOptions(("last",), transpose=True)).features
    np.testing.assert_array_equal(features.to_block().values, np.loadtxt(path)[:-1])


def test_secom_missing_values_are_preserved(public_data):
    dataset = load(str(public_data / "sensors/secom/secom_subset.csv"), ReadOptions(("y",)))
    assert np.isnan(dataset.features.to_block().values).sum() == 10_834
