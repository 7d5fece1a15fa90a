"""Half of a surrogate pair is no character, and cannot be tokenized."""


def whole_characters(text: str) -> str:
    """With U+FFFD for each lone half."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
