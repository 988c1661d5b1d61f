"""What `nereid serve` says when it is ready: where it listens, and commands to try."""

import json
import shlex

from nereid.serving.triton_flags import LOOPBACK_OF
from nereid.settings import Settings
from nereid_client.wire import DEFAULT_URL

_SAMPLE = {"prompt": "The sea is salty because", "max_tokens": 30}


def banner(settings: Settings) -> list[str]:
    """The lines to log, none of which has the key. `settings` must say how to reach Triton."""
    host = LOOPBACK_OF.get(settings.url_host, settings.url_host)
    api = f"{'https' if settings.api_cert else 'http'}://{host}:{settings.api_port}"
    lines, commands = [f"ready: serving {', '.join(settings.model_names)}"], []
    if settings.gateway:
        lines.append(f"  OpenAI's API: {api}/v1  Anthropic's and TGI's: {api}")
        key = ' -H "Authorization: Bearer $NEREID_API_KEY"' * bool(settings.api_key)
        body = f"-H content-type:application/json -d {shlex.quote(json.dumps(_SAMPLE))}"
        commands.append(f"curl {shlex.quote(f'{api}/v1/completions')}{key} {body}")
    lines.append(
        f"  Triton's gRPC: {settings.triton_address}  HTTP: http://{host}:{settings.http_port}"
        f"  metrics: http://{host}:{settings.metrics_port}/metrics"
    )
    if not settings.triton_ca:  # with TLS it needs files that only the user can name
        url = f" --url {shlex.quote(settings.triton_address)}"
        commands.append("nereid chat" + url * (settings.triton_address != DEFAULT_URL))
    return lines + [f"  try: {command}" for command in commands]
