"""vLLM's keywords that the library does not act on."""

from collections.abc import Callable, Collection, Mapping
from functools import wraps
from types import EllipsisType
from typing import Any, TypeVar

from kvtide.support.errors import InvalidRequestError

# Each with the values, beside None, at which it changes no reply; `...` is any.
Neutral = Mapping[str, tuple[object, ...] | EllipsisType]
Class = TypeVar("Class", bound=type[Any])


def check_keywords(given: Mapping[str, Any], known: Collection[str], neutral: Neutral) -> None:
    for name, value in given.items():
        if name in known:
            continue
        if name not in neutral:
            raise TypeError(f"unexpected keyword argument {name!r}; the keywords are {', '.join(known)}")
        harmless = neutral[name]
        if harmless is ... or value is None or (name == "best_of" and value == given.get("n")):
            continue
        if not any(isinstance(value, type(one)) and value == one for one in harmless):  # an array has no truth
            message = f"{name} is not supported, and ignoring it would change the reply; leave it out"
            raise InvalidRequestError(message, name, "unsupported_parameter")


def passes_over(neutral: Neutral) -> Callable[[Class], Class]:
    """Has a dataclass take these keywords too."""

    def decorate(cls: Class) -> Class:
        init, known = cls.__init__, cls.__dataclass_fields__

        @wraps(init)
        def checked_init(self: object, **given: Any) -> None:
            check_keywords(given, known, neutral)
            init(self, **{name: value for name, value in given.items() if name in known})

        cls.__init__ = checked_init
        return cls

    return decorate
