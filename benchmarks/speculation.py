"""What speculation gains and costs: two engines, one with it and one without, take each piece of work by turns.

usage: python benchmarks/speculation.py MODEL [edit] [agent] [prose] [crowd] [noise] [--rounds N] [--scale X]

One stream's rate leaves out the prompt, and the crowd's includes it. No round drafts from an earlier one.
"""

import argparse
import itertools
import random
import time
from collections import Counter

from kvtide import LLM, SamplingParams
from kvtide.lab.bench.workloads.messages import EDITS, QUESTIONS

SYSTEM = """You are an agent that works on a ticket system by calling functions. These are the functions:

[{"name": "search_tickets", "parameters": {"project": "string", "query": "string", \
"status": "open or closed", "limit": "integer"}},
 {"name": "update_ticket", "parameters": {"project": "string", "ticket_id": "integer", \
"assignee": "string", "priority": "low, normal or high"}},
 {"name": "add_comment", "parameters": {"project": "string", "ticket_id": "integer", "text": "string", \
"notify": "boolean"}}]

Reply with one call and nothing else, in this form:
<tool_call>[{"name": "function", "arguments": {"parameter": "value"}}]</tool_call>"""
SESSIONS = (
    (
        "Find up to 5 open tickets about login errors in the project storefront.",
        "Found 4312 and 4377. Assign 4312 to Maria with high priority.",
        "Done. Assign 4377 to Tom with normal priority.",
        "Done. Comment on 4312 that the fix ships on Friday, and notify.",
    ),
    (
        "Find up to 10 closed tickets about slow exports in the project billing.",
        "Found 918 and 1204. Assign 918 to Priya with low priority.",
        "Done. Comment on 1204 that it is a duplicate, and do not notify.",
        "Done. Find up to 10 open tickets about missing invoices.",
    ),
)


class Pair:
    def __init__(self, on, off, scale):
        self.llms, self.scale = {"on": on, "off": off}, scale
        self.turns = itertools.cycle((("on", "off"), ("off", "on")))
        self.salt = ""
        self.seconds, self.steps, self.tokens = Counter(), Counter(), Counter()

    def scaled(self, length):
        return max(2, round(length * self.scale))

    def chat(self, messages, max_tokens):
        params, replies = SamplingParams(max_tokens=max_tokens, temperature=0, logprobs=1), []
        for name in next(self.turns):
            stream = self.llms[name].chat_stream(messages, params, cache_salt=self.salt)
            times, outputs = zip(*((time.perf_counter(), update.outputs[0]) for update in stream), strict=True)
            self.seconds[name] += times[-1] - times[0]
            self.steps[name] += len(outputs) - 1
            self.tokens[name] += sum(len(output.token_ids) for output in outputs[1:])
            replies.append([entry for output in outputs for entry in output.logprobs])
        assert replies[0] == replies[1], "the logprobs differ"
        return "".join(output.text for output in outputs)

    def edit(self):
        for text in EDITS:
            self.chat([{"role": "user", "content": text}], 192)

    def agent(self):
        for session in SESSIONS:
            messages = [{"role": "system", "content": SYSTEM}]
            for text in session:
                messages.append({"role": "user", "content": text})
                messages.append({"role": "assistant", "content": self.chat(messages, 80)})

    def prose(self):
        for text in QUESTIONS:
            self.chat([{"role": "user", "content": text}], self.scaled(128))

    def crowd(self, **fields):
        draw, replies = random.Random(self.salt), []
        prompts = [draw.choices(range(300, 20_000), k=self.scaled(128)) for _ in range(16)]
        params = SamplingParams(**{"max_tokens": self.scaled(128), "temperature": 0, "ignore_eos": True} | fields)
        for name in next(self.turns):
            start = time.perf_counter()
            updates = [*self.llms[name].generate_stream(prompts, params, cache_salt=self.salt)]
            self.seconds[name] += time.perf_counter() - start
            self.steps[name] += len(updates)
            self.tokens[name] += sum(len(update.outputs[0].token_ids) for update in updates)
            updates.sort(key=lambda update: update.index)
            replies.append([token for update in updates for token in update.outputs[0].token_ids])
        assert replies[0] == replies[1], "the tokens differ"

    def noise(self):
        """A crowd whose replies cannot be guessed, as greedy ones to random prompts can."""
        self.crowd(temperature=1.5, seed=0)

    def measure(self, workload, rounds):
        self.seconds, self.steps, self.tokens = Counter(), Counter(), Counter()
        for number in range(rounds):
            self.salt = f"{workload} {number}"
            getattr(self, workload)()
        on, off = (self.tokens[name] / self.seconds[name] for name in self.llms)
        print(
            f"{workload}: {on:.1f} tokens/s with speculation, {off:.1f} without ({on / off:.3f}x); "
            f"{self.tokens['on'] / self.steps['on']:.2f} tokens a step; equal answers",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="*", default=["edit", "agent", "prose", "crowd", "noise"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1, help="of the lengths in prose, crowd and noise")
    parser.add_argument("--quantization", default="int8")
    args = parser.parse_args()
    settings = {"quantization": args.quantization, "kv_cache_memory_bytes": "1GiB", "kv_warming": False}
    with LLM(args.model, **settings) as on, LLM(args.model, speculate=0, **settings) as off:
        pair = Pair(on, off, args.scale)
        pair.chat([{"role": "user", "content": "Count to five."}], 4)  # brings the weights into memory
        for workload in args.workloads:
            pair.measure(workload, args.rounds)
