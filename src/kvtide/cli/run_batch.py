"""kvtide run-batch"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kvtide.cli.options import takes_only
from kvtide.settings import ServerSettings, Settings
from kvtide.support.errors import KvtideError

_OF_A_SERVER = (
    *("served_model_name", "download_dir", "hf_token"),
    *("max_request_tokens", "max_request_logprobs", "max_body_bytes", "max_json_depth", "max_json_values"),
)


@takes_only(*Settings.model_fields, *_OF_A_SERVER)
def run_batch(
    settings: ServerSettings,
    input_file: Annotated[
        Path, typer.Option("-i", "--input-file", metavar="FILE", help="One request a line, in OpenAI's batch format.")
    ],
    output_file: Annotated[
        Path, typer.Option("-o", "--output-file", metavar="FILE", help="One row for each. A run that stopped resumes.")
    ],
) -> None:
    """Answer a file of requests, computing each shared prefix once."""
    from kvtide.runtime.hub_access import hub_access
    from kvtide.server.batch import run
    from kvtide.support.endpoint import printable
    from kvtide.support.files import expand_home

    for path in (input_file, output_file):
        if path.parts[:1] in (("http:",), ("https:",)):
            raise KvtideError("run-batch reads and writes only files, not URLs; download the input first")
    with hub_access(settings.download_dir, settings.hf_token):
        summary = run.run_batch(settings, expand_home(input_file), expand_home(output_file))
    num_answered = summary.num_lines - summary.num_failed
    report = f"{num_answered:,} of {summary.num_lines:,} lines are answered in {output_file}"
    report += f", {summary.num_resumed:,} of them by an earlier run." if summary.num_resumed else "."
    if summary.prompt_tokens:
        report += f" {summary.cached_tokens:,} of this run's {summary.prompt_tokens:,} prompt tokens were cached."
    if summary.first_failure:
        report += f" Lines with an error row: {summary.num_failed:,}."
        report += " The first is line {}: {}".format(*summary.first_failure)
    if not num_answered:
        raise KvtideError(report)
    print(printable(report), file=sys.stderr)
