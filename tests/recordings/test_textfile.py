import bz2
import gzip
import lzma
import zlib

import numpy as np
import pytest

from primitive_cache.recordings import textfile


@pytest.mark.parametrize(
    ("compress", "decompressor"),
    [
        (gzip.compress, lambda: zlib.decompressobj(31)),
        (lambda data: lzma.compress(data, preset=0), lzma.LZMADecompressor),
        (lambda data: bz2.compress(data, 1), bz2.BZ2Decompressor),
    ],
    ids=["gzip", "xz", "bzip2"],
)
def test_a_cut_costs_at_most_a_thousandth_more_than_it_must(tmp_path, compress, decompressor):
    text = "".join(f"{n}\n" for n in np.random.default_rng(0).integers(0, 10**6, 50_000))
    data = compress(text.encode())
    for length in (len(data) // 3, len(data) * 3 // 4, len(data) - 5):
        (path := tmp_path / "cut").write_bytes(data[:length])
        warnings, whole = [], decompressor().decompress(data[:length])
        read = "".join(block.text for block in textfile.blocks(path, warnings))
        assert text.startswith(read) and len(read) >= 0.999 * len(whole) - 1 > 50_000
        assert len(warnings) == 1 and "cut short" in warnings[0]
