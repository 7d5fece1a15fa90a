"""An evaluation's figures, as its JSON file holds them."""

from typing import Literal

from pydantic import BaseModel

from kvtide.lab.eval.passages import Sample

FORMAT_VERSION = 1
# The weights behind KL and top-1. Those of a quantized file are widened, or else packed, and then round their inputs.
ComparedOn = Literal["checkpoint", "widened", "packed"]


class Recall(BaseModel):
    depth: float  # in the context, from 0 to 1
    recalled: int
    planted: int


class Quality(BaseModel):
    kl: float  # nats a token, from the exact cache's prediction
    kl_standard_error: float | None
    top1_agreement: float
    perplexity: float
    recall: list[Recall]


class Row(BaseModel):
    name: str
    quality: Quality
    bytes_per_token: float  # in the tier if there is a codec, and otherwise in the pool and its sketches
    smaller: float  # than with 16 bits and every row kept; windows and recurrent state count on both sides
    fewer_rows: float  # in the layers that retention applies to
    rows_read: float | None = None  # as a share of all, in the layers that a read budget holds for
    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    restore_tokens_per_s: float | None
    restore_speedup: float | None  # over computing the context with the exact cache


class Report(BaseModel):
    format: Literal["kvtide-eval"] = "kvtide-eval"
    version: int = FORMAT_VERSION
    model: str
    quantization: str | None
    compared_on: ComparedOn = "checkpoint"
    machine: str
    concurrency: int | None = None  # the most passages that ran together
    text: str
    sample: Sample
    rows: list[Row]  # the exact cache first
    refused: dict[str, str]  # the reason for each candidate that could not be measured
