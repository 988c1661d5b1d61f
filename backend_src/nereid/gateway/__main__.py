"""The gateway's process under `nereid serve`, set up by NEREID_* variables."""

import sys

import nereid_client
from nereid.errors import NereidError
from nereid.gateway.server import serve
from nereid.settings import Settings

try:
    serve(Settings.from_environment(), announces=False)  # `nereid serve` prints the address
except (NereidError, nereid_client.NereidError) as error:
    sys.exit(f"nereid: {error}")
