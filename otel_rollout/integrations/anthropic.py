"""The `anthropic` client: inside a rollout, each request to a model is an `llm` span."""

from otel_rollout.integrations import Integration
from otel_rollout.integrations._clients.requests import Library, client_hooks

_LIBRARY = Library(
    "anthropic",
    operations={"v1/messages": "chat", "v1/complete": "text_completion"},
    providers={"Bedrock": "aws.bedrock", "Vertex": "gcp.vertex_ai"},
)

INTEGRATION = Integration("anthropic", ("0.60", "2.25"), client_hooks(_LIBRARY))
