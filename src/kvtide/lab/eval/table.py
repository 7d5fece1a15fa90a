"""Show a report on a terminal."""

from kvtide.lab.bench.table import make_table, number, wide_console
from kvtide.lab.eval.results import Report, Row
from kvtide.support.endpoint import printable

_QUANTIZED = {
    "widened": " (its weights widened to floats for KL and top-1)",
    "packed": " (no memory to widen its weights: KL and top-1 include the rounding of their inputs)",
}


def describe(report: Report) -> str:
    sample = report.sample
    weights = f" ({report.quantization} weights; unquantized for KL and top-1)" if report.quantization else ""
    return (
        f"{printable(report.model)}{_QUANTIZED.get(report.compared_on, weights)} on {printable(report.text)}\n"
        f"{sample.passages} x {sample.scored:,} tokens, each time after a context of {sample.context:,}"
    )


def format_kl(kl: float) -> str:
    """Three digits and no exponent, so that a column compares at a glance."""
    return f"{kl:.{next((places for places in range(2, 7) if kl >= 10 ** (2 - places)), 7)}f}" if kl else "0"


def print_report(report: Report) -> None:
    columns = [_cells(row) for row in report.rows]
    headers = [header for header in columns[0] if any(cells[header] for cells in columns)]
    console = wide_console()
    console.print(f"{describe(report)}; {report.machine}, {report.concurrency} at a time\n")
    console.print(make_table(headers, ([cells[header] or "-" for header in headers] for cells in columns)))
    for name, reason in report.refused.items():
        console.print(printable(f"Not measured, {name}: {reason}"))


def _cells(row: Row) -> dict[str, str | None]:
    quality, recall = row.quality, row.quality.recall

    def optional(value: float | None, unit: str = "") -> str | None:
        return None if value is None else number(value) + unit

    return {
        "Setting": row.name,
        "Bytes\n/token": number(row.bytes_per_token),
        "Smaller": number(row.smaller) + "x",
        "Fewer\nrows": optional(row.fewer_rows, "x") if row.fewer_rows > 1 else None,
        "Rows\nread": None if row.rows_read is None else f"{row.rows_read:.1%}",
        "KL": format_kl(quality.kl),
        "+/-": format_kl(quality.kl_standard_error) if quality.kl_standard_error else None,
        "Top-1": f"{quality.top1_agreement:.1%}",
        "PPL": f"{quality.perplexity:,.2f}",
        "Facts": f"{sum(each.recalled for each in recall)}/{sum(each.planted for each in recall)}" if recall else None,
        "Early\nto late": " ".join(str(each.recalled) for each in recall),
        "Prefill\ntok/s": optional(row.prefill_tokens_per_s),
        "Decode\ntok/s": optional(row.decode_tokens_per_s),
        "Restore\ntok/s": optional(row.restore_tokens_per_s),
        "Restore\n/prefill": optional(row.restore_speedup, "x"),
    }
