"""What is asked of a server, or of an engine in its place. No two prompts begin alike, unless that is the point."""

import numpy as np

from tests.gpu.check.running.report import Figure


class Workloads:
    def __init__(self, client, size):
        self._client, self._size, self._random = client, size, np.random.default_rng(0)
        self._twice = range(min(2, size.repeats))

    def figures(self):
        yield from self._first_request()
        yield from self._one_stream()
        yield from self._prefills()
        yield from self._streams()
        yield from self._retention()
        yield from self._equality()

    def _first_request(self):
        first, second = (self._run(1, self._size.prompt_tokens, 4, top_p=0.9, temperature=1) for _ in range(2))
        yield self._figure("first_request", "the first request", 1000 * first, "ms", f"the second {1000 * second:.0f}")

    def _one_stream(self):
        count = self._size.new_tokens
        yield self._figure("one_stream", "one stream", count / min(self._run(1, 16, count) for _ in self._twice))

    def _prefills(self):
        for key, length in zip(("short", "long"), self._size.long_prompts, strict=True):
            seconds = min(self._run(1, length, 1) for _ in range(self._size.repeats))
            yield self._figure(f"prefill.{key}", f"prefill of {length:,}", length / seconds)

    def _streams(self):
        size, sampling = self._size, {"temperature": 1, "top_p": 0.9}
        self._run(size.streams, 16, 4, **sampling)
        rate = size.streams * size.new_tokens / self._run(size.streams, size.prompt_tokens, size.new_tokens, **sampling)
        share = getattr(self._client, "busy_share", None)
        note = share and f"the client used {share:.0%} of a core"
        yield self._figure("streams", f"{size.streams} streams with top_p", rate, note=note)

    def _retention(self):
        """Replies begin and end at different times. What longer ones add is steps that all the requests decode in."""
        count, length, new, budget = self._size.retention

        def seconds(**options):
            whole = min(self._run(count, length, new, **options) for _ in self._twice)
            return whole, (self._run(count, length, 3 * new, **options) - whole) / (2 * new)

        plain_whole, plain_step = seconds()
        for policy in ("window", "snapkv"):
            whole, step = seconds(kv_cache={"retention": policy, "budget": budget})
            note = f"{count * new / whole:,.0f} against {count * new / plain_whole:,.0f} tokens/s"
            name = f"{count} requests of {length:,} + {new} with {policy}, over none"
            yield self._figure(f"retention.{policy}", name, plain_whole / whole, "x as fast", note)
            name, note = f"decoding with {policy}, over none", f"{1000 * step:.2f} against {1000 * plain_step:.2f} ms"
            yield self._figure(f"retention.{policy}.decoding", name, plain_step / step, "x as fast", note)

    def _equality(self):
        longest, new = self._size.long_prompts[0], min(12, self._size.new_tokens)
        bodies = [
            {"prompt": self._prompt(longest * (at + 1) // 8 + 33), "max_tokens": new, "logprobs": 0, "seed": at}
            | {"temperature": at % 2, "top_p": 0.9}
            for at in range(8)
        ]
        alone = [self._client.complete([body])[0] for body in bodies]
        cached = self._client.complete(bodies)
        self._client.forget()
        batched = self._client.complete(bodies)
        assert all(reply.num_cached for reply in cached) and not any(reply.num_cached for reply in batched)
        assert all(len(reply.logprobs) == new for reply in alone)
        pairs = zip(alone * 2, cached + batched, strict=True)
        count = sum((one.tokens, one.logprobs) != (other.tokens, other.logprobs) for one, other in pairs)
        yield self._figure("unequal", "replies whose logprobs differ, batched or cached, from alone", count, "of 16")

    def _prompt(self, length):
        return self._random.integers(self._size.config.vocab_size, size=length).tolist()

    def _complete(self, count, length, new_tokens, **fields):
        fields = {"max_tokens": new_tokens, "temperature": 0} | fields
        replies = self._client.complete([{"prompt": self._prompt(length), **fields} for _ in range(count)])
        assert all((reply.num_tokens, reply.num_cached) == (new_tokens, 0) for reply in replies), replies
        return replies

    def _run(self, *work, **fields):
        """The seconds until the last reply has ended."""
        return max(reply.last for reply in self._complete(*work, **fields))

    def _figure(self, key, name, value, unit="tokens/s", note=None):
        return Figure(key, name, value, unit, "; ".join(filter(None, (note, self._client.route))))
