"""What the `openai` and `anthropic` integrations share. One generator writes both clients, so their insides match."""
