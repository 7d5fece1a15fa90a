import pytest

from kvtide.kv.tiers.base import Key, tenant_id
from kvtide.kv.tiers.record import HEADER_BYTES, RecordError, label_id_of, pack, unpack

KEY = Key(tenant_id("a"), bytes(range(16)))
PAYLOAD = b"the payload of a block"
LABEL_ID = b"label id"


@pytest.fixture(params=[None, LABEL_ID])
def record(request):
    return b"".join(pack(KEY, "raw", PAYLOAD, request.param))


def cause(record, key=KEY, codec="raw"):
    with pytest.raises(RecordError) as caught:
        unpack(key, codec, record)
    return caught.value.cause


def test_the_payload_comes_back_without_a_copy(record):
    payload = unpack(KEY, "raw", record)
    assert payload == PAYLOAD
    assert payload.obj is record


def test_every_truncation_is_caught(record):
    assert {cause(record[:size]) for size in range(len(record))} == {"truncated"}


def test_every_flipped_bit_is_caught(record):
    causes = []
    for bit in range(8 * len(record)):
        altered = bytearray(record)
        altered[bit // 8] ^= 1 << bit % 8
        causes.append(cause(altered))
    assert set(causes[: 8 * 6]) == {"foreign"}
    assert set(causes[8 * 6 : 8 * 8]) == {"version"}
    assert set(causes[8 * HEADER_BYTES :]) == {"checksum"}
    assert cause(record + b"\0") == "checksum"


def test_a_record_is_bound_to_its_key_and_codec(record):
    assert cause(record, KEY._replace(digest=bytes(16))) == "key"
    assert cause(record, KEY._replace(tenant=tenant_id("b"))) == "key"
    assert cause(record, codec="int8") == "codec"
    assert unpack(KEY, None, record) == PAYLOAD


def test_a_label_follows_the_codec_in_version_2_and_is_told_only_of_its_own_key():
    header, _ = pack(KEY, "raw", PAYLOAD, LABEL_ID)
    assert (header[6:8], header[32:48], len(header)) == (b"\2\0", b"raw\0\0\0\0\0" + LABEL_ID, HEADER_BYTES)
    assert label_id_of(KEY, header) == LABEL_ID
    assert label_id_of(KEY._replace(digest=bytes(16)), header) is None
    assert label_id_of(KEY, pack(KEY, "a long codec", PAYLOAD)[0]) is None
