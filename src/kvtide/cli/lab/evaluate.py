"""kvtide eval"""

from pathlib import Path
from typing import Annotated

from typer import Option

from kvtide.cli.lab.options import MODEL_SETTINGS, Seed, Texts, say
from kvtide.cli.options import takes_only
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError


@takes_only(
    *MODEL_SETTINGS,
    "kv_cache_dtype",
    "kv_retention",
    "kv_budget",
    "kv_read_budget",
    "kv_gates",
    "kv_tier",
    "kv_overflow",
)
def evaluate(
    settings: Settings,
    kv: Annotated[
        list[str] | None,
        Option(
            metavar="SETTING,...",
            help="What to compare: int4, read:8x, overflow:4x, dms:4x, snapkv:256, tier:svd:3, int4+dms:4x. Repeats. "
            "By default, every format, codec and policy, and a read budget.",
        ),
    ] = None,
    texts: Texts = None,
    context: Annotated[int, Option(metavar="N", min=32, help="Tokens in the cache before any is scored.")] = 1024,
    scored: Annotated[int, Option(metavar="N", min=3, help="Tokens scored after each context.")] = 128,
    passages: Annotated[int, Option(metavar="N", min=1, help="Contexts to score.")] = 4,
    recall_passages: Annotated[int, Option(metavar="N", min=0, max=1000, help="Contexts with planted facts.")] = 2,
    facts: Annotated[int, Option(metavar="N", min=1, max=1000, help="Facts planted in each of those.")] = 5,
    concurrency: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Passages that run together. By default up to 8, and 1 with overflow."),
    ] = None,
    seed: Seed = 0,
    json: Annotated[Path | None, Option(metavar="FILE", help="Save the result.")] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw quality against size as .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Compare KV settings with the exact cache: quality, bytes and speed."""
    from kvtide.lab.bench.results import save_json
    from kvtide.lab.eval.candidates import DEFAULTS, choose_candidates
    from kvtide.lab.eval.evaluator import Evaluator
    from kvtide.lab.eval.passages import Sample
    from kvtide.lab.eval.table import print_report
    from kvtide.lab.files import check_reports, model_files

    asked = choose_candidates(kv or [], settings, context)
    candidates = asked or choose_candidates(DEFAULTS, settings, context)
    json, plot = check_reports(json, plot, [*(texts or ()), *model_files(settings)])
    sample = Sample(
        context=context, scored=scored, passages=passages, recall_passages=recall_passages, facts=facts, seed=seed
    )
    if any(each.pool_tokens for each in candidates):  # such a pool holds one passage, and speeds should compare
        concurrency = concurrency or 1
    evaluator = Evaluator(settings, sample, texts or [], say, concurrency)
    try:
        evaluator.measure(candidates)
    finally:  # what was measured before a Ctrl-C is shown too
        if (report := evaluator.report(candidates)).rows:
            print_report(report)
            if json:
                save_json(report, json)
    if plot:
        from kvtide.lab.eval.plot import save_plot  # matplotlib takes a second to import

        save_plot(report, plot)
    if asked and report.refused:
        name, reason = next(iter(report.refused.items()))
        raise KvtideError(f"{name} was not measured: {reason}")
