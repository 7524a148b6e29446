"""The built-in datasets, loaded as ``sample:NAME``."""

from dataclasses import replace
from importlib.machinery import PathFinder
from itertools import product
from pathlib import Path

import numpy as np

from featurestream.columns import MatrixTable
from featurestream.errors import InputError
from featurestream.readers.dataset import ReadOptions
from featurestream.readers.parsed import ParsedFile, TypedTable

_WDBC_STATISTICS = "mean {}", "{} error", "worst {}"
_WDBC_MEASUREMENTS = (
    *("radius", "texture", "perimeter", "area", "smoothness"),
    *("compactness", "concavity", "concave points", "symmetry", "fractal dimension"),
)

_PLANT_ROW_COUNT = 600
_PLANT_MACHINES = (
    *("pump", "motor", "gearbox", "bearing", "fan"),
    *("valve", "boiler", "chiller", "filter", "tank"),
)
_PLANT_SENSORS = (
    *("temperature", "pressure", "vibration", "current", "voltage"),
    *("speed", "flow", "noise", "humidity", "load"),
)
# Each pair of faults shares two causes, so the labels form three correlated groups.
_CAUSES_BY_FAULT = {
    "overheating": ("motor temperature", "motor current", "fan speed"),
    "power trip": ("motor temperature", "motor current", "motor voltage"),
    "leak": ("pump pressure", "valve flow", "tank humidity"),
    "blockage": ("pump pressure", "valve flow", "filter pressure"),
    "wear": ("bearing vibration", "gearbox noise", "bearing temperature"),
    "misalignment": ("bearing vibration", "gearbox noise", "gearbox load"),
}


def read_sample(name: str, options: ReadOptions) -> ParsedFile:
    """Return a sample with its default target, unless ``options`` specifies another."""
    factories = {"wdbc": _read_wdbc, "multilabel": _generate_plant_faults}
    if (factory := factories.get(name.strip().lower())) is None:
        available = " and ".join(f"sample:{key}" for key in factories)
        raise InputError(f"unknown sample {name!r}; the samples are {available}")
    sample = factory()
    return replace(sample, targets=None) if options.targets or options.labels else sample


def _read_wdbc() -> ParsedFile:
    """Read scikit-learn's Wisconsin breast cancer data without the slow import of ``sklearn``."""
    package = PathFinder.find_spec("sklearn")
    if package is None or package.origin is None:
        raise InputError("sample:wdbc requires scikit-learn, which is not installed")
    with (Path(package.origin).parent / "datasets/data/breast_cancer.csv").open() as file:
        _row_count, _column_count, *classes = file.readline().strip().split(",")
        matrix = np.loadtxt(file, delimiter=",")
    names = [
        statistic.format(measurement)
        for statistic, measurement in product(_WDBC_STATISTICS, _WDBC_MEASUREMENTS)
    ]
    table = MatrixTable(np.asfortranarray(matrix), [*names, "diagnosis"])
    return ParsedFile(TypedTable(table, {len(names): tuple(classes)}), targets=["diagnosis"])


def _generate_plant_faults() -> ParsedFile:
    """Generate 100 sensor columns, of which 12 cause 6 fault labels and the rest are noise."""
    rng = np.random.RandomState(0)  # Unlike Generator, its stream is stable across NumPy versions.
    columns = {
        f"{machine} {sensor}": rng.standard_normal(_PLANT_ROW_COUNT)
        for machine, sensor in product(_PLANT_MACHINES, _PLANT_SENSORS)
    }
    for fault, causes in _CAUSES_BY_FAULT.items():
        stress = sum(columns[cause] for cause in causes) + rng.normal(0, 0.5, _PLANT_ROW_COUNT)
        columns[fault] = (stress > 0.8).astype(np.float64)
    table = MatrixTable(np.array([*columns.values()]).T, [*columns])
    return ParsedFile(table, targets=tuple(_CAUSES_BY_FAULT))
