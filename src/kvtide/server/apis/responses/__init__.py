"""/v1/responses, without stored state: each request brings its whole conversation."""

from typing import Any

from kvtide.server.apis.fields import fields_renamed
from kvtide.server.apis.responses.fields import ResponsesFields
from kvtide.server.apis.responses.wire import ResponsesWire
from kvtide.server.reply import Job
from kvtide.server.service import Service


def translate(service: Service, body: dict[str, Any], tenant: str) -> Job:
    service.check_counts(body, "input", "tools")
    fields = ResponsesFields.read(body)
    model = service.model_name(fields.model)
    with fields_renamed(max_tokens="max_output_tokens", prompt="input", messages="input"):
        turn = service.intake.turn(fields.chat(), fields.options(service, tenant, max_tokens=fields.max_output_tokens))
    return Job.of_turn(turn, ResponsesWire(turn, model, fields, body, service.runtime.tokenizer), fields.stream)
