"""A damaged result is refused, or reads as it was. The reader is a child, in case it hangs."""

from pathlib import Path

import pytest

import tdjax
from tests.study.cases import assert_same, child, run


def read_with_each_sector_zeroed(path):
    path, copy = Path(path), Path(f"{path}.damaged")
    good, expected = path.read_bytes(), tdjax.load(path)
    for start in range(0, len(good), 512):
        copy.write_bytes((good[:start] + bytes(512) + good[start + 512 :])[: len(good)])
        try:
            assert_same(tdjax.load(copy), expected)
        except ValueError as error:
            assert str(copy) in str(error)
            print(error)


@pytest.mark.slow
def test_a_zeroed_sector_never_hangs_or_changes_a_number(path):
    tdjax.save(run(seeds=2, steps=5), path)
    with child(read_with_each_sector_zeroed, path) as process:
        refusals, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert "its text is damaged" in refusals and "fails its checksum" in refusals
