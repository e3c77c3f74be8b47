"""The `openai` client: inside a rollout, each request to a model is an `llm` span."""

from otel_rollout.integrations import Integration
from otel_rollout.integrations._clients.requests import Library, client_hooks

_LIBRARY = Library(
    "openai",
    operations={"chat/completions": "chat", "responses": "chat", "completions": "text_completion"},
    providers={"Azure": "azure.ai.openai", "Bedrock": "aws.bedrock"},
)

INTEGRATION = Integration("openai", ("1.99", "3.76"), client_hooks(_LIBRARY))
