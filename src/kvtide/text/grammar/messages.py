"""The first byte of the worker's answer."""

MASK = b"m"  # 32-bit words follow: a draft's length, its tokens, whether each is forced, and one more mask than tokens
FAILED = b"f"  # the reason follows
UNKNOWN = b"u"  # it has no such sample: send the grammar and all tokens
