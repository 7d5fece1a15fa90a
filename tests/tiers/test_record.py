import pytest

from kvtide.kv.tiers.base import Key, tenant_id
from kvtide.kv.tiers.record import HEADER_BYTES, RecordError, pack, unpack

KEY = Key(tenant_id("a"), bytes(range(16)))
PAYLOAD = b"the payload of a block"
RECORD = b"".join(pack(KEY, "raw", PAYLOAD))


def cause(record, key=KEY, codec="raw"):
    with pytest.raises(RecordError) as caught:
        unpack(key, codec, record)
    return caught.value.cause


def test_the_payload_comes_back_without_a_copy():
    payload = unpack(KEY, "raw", RECORD)
    assert payload == PAYLOAD
    assert payload.obj is RECORD


def test_every_truncation_is_caught():
    assert {cause(RECORD[:size]) for size in range(len(RECORD))} == {"truncated"}


def test_every_flipped_bit_is_caught():
    causes = []
    for bit in range(8 * len(RECORD)):
        altered = bytearray(RECORD)
        altered[bit // 8] ^= 1 << bit % 8
        causes.append(cause(altered))
    assert set(causes[: 8 * 6]) == {"foreign"}
    assert set(causes[8 * 6 : 8 * 8]) == {"version"}
    assert set(causes[8 * HEADER_BYTES :]) == {"checksum"}
    assert cause(RECORD + b"\0") == "checksum"


def test_a_record_is_bound_to_its_key_and_codec():
    assert cause(RECORD, KEY._replace(digest=bytes(16))) == "key"
    assert cause(RECORD, KEY._replace(tenant=tenant_id("b"))) == "key"
    assert cause(RECORD, codec="int8") == "codec"
    assert unpack(KEY, None, RECORD) == PAYLOAD
