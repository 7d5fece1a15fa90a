import pytest

from kvtide.support.sizes import format_size, parse_count, parse_size

SIZES = {
    "134217728": 2**27,
    "134_217_728": 2**27,
    "128MiB": 2**27,
    " 128 mib ": 2**27,
    "128Mi": 2**27,
    "2G": 2**31,
    "2g": 2 * 10**9,
    "2GB": 2 * 10**9,
    "1.5 gb": 1_500_000_000,
    ".5TiB": 2**39,
    "10 B": 10,
}


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_sizes_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GiB", "-1G", "1,5G", "1.5", "1.024", "2GG", "50%", "inf"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(ValueError, match="must be a size such as"):
        parse_size(text)


def test_counts_read_as_in_vllm():
    assert [parse_count(text) for text in ("4096", "4k", "4K", "25.6k")] == [4096, 4000, 4096, 25_600]
    with pytest.raises(ValueError, match="must be a whole number"):
        parse_count("4KiB")


def test_a_size_is_shown_in_the_unit_that_suits_it():
    shown = [format_size(size) for size in (1023, 1536, 2**20 - 1, 5 * 2**30, 2**50)]
    assert shown == ["1023 B", "1.5 KiB", "1.0 MiB", "5.0 GiB", "1024.0 TiB"]
