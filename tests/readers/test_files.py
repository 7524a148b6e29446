import bz2
import gzip
import io
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from featurestream.errors import InputError
from tests.readers.example_table import X, Y, assert_matches_example


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "xlsx", "npy", "npz", "csv.gz", "zip"])
def test_corrupt_file_error_names_the_file(load_content, suffix):
    with pytest.raises(InputError, match=rf"t\.{suffix}: "):
        load_content(b"PK\3\4 this is something else", "y", name=f"t.{suffix}")


def compress_zip(content, *names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names or ("directory/t.csv", "__MACOSX/._t.csv"):
            archive.writestr(name, content)
    return file.getvalue()


COMPRESSORS = {
    "t.csv.gz": gzip.compress,
    "t.csv.bz2": bz2.compress,
    "t.CSV.XZ": lzma.compress,
    "t.csv.zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "t.zip": compress_zip,
}


@pytest.mark.parametrize("name", COMPRESSORS)
@pytest.mark.parametrize("use_arrow", [False, True])
def test_compressed_text_is_read_and_truncation_is_rejected(
    load_content, monkeypatch, name, use_arrow
):
    monkeypatch.setattr("featurestream.readers.text._should_use_arrow", lambda *_: use_arrow)
    compressed = COMPRESSORS[name](pd.DataFrame(X).assign(y=Y).to_csv().encode("utf-8-sig"))
    assert_matches_example(load_content(compressed, "y", name=name))
    with pytest.raises(InputError):
        load_content(compressed[:-30], "y", name=name)


def test_archive_with_several_members_is_rejected(load_content):
    with pytest.raises(InputError, match="contains 2 files"):
        load_content(compress_zip(b"a,y\n", "a.csv", "b.csv"), name="t.zip")
