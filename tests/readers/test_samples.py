import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

from featurestream.errors import InputError
from featurestream.readers import ReadOptions, load


def test_wdbc_equals_scikit_learn_dataset():
    dataset, expected = load("sample:wdbc"), load_breast_cancer()
    assert dataset.features.names == expected.feature_names.tolist()
    np.testing.assert_array_equal(dataset.features.to_block().values, expected.data.T)
    assert (dataset.target.kind, dataset.target.columns.names) == ("classes", ["diagnosis"])
    np.testing.assert_array_equal(dataset.target.columns.values[0], expected.target)


def test_sample_target_can_be_overridden():
    table = load("sample:wdbc", ReadOptions(("mean area",))).features.to_arrow()
    expected = load_breast_cancer()
    assert table["diagnosis"].to_pylist() == expected.target_names[expected.target].tolist()


def test_multilabel_sample_has_known_causes_and_correlated_labels():
    dataset = load("sample:multilabel")
    features, labels = dataset.features.to_block(), dataset.target.columns
    assert (features.values.shape, labels.values.shape) == ((100, 600), (6, 600))
    leak = labels.values[labels.names.index("leak")]
    correlations = np.corrcoef(leak, features.values)[0, 1:]
    causes = {features.names[position] for position in np.flatnonzero(abs(correlations) > 0.2)}
    assert causes == {"pump pressure", "valve flow", "tank humidity"}
    assert np.corrcoef(leak, labels.values[labels.names.index("blockage")])[0, 1] > 0.3
    np.testing.assert_array_equal(
        load("sample:multilabel").features.to_block().values, features.values
    )


def test_unknown_sample_error_lists_samples():
    with pytest.raises(InputError, match="sample:wdbc and sample:multilabel"):
        load("sample:iris")
