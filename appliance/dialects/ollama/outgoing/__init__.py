"""The appliance as a client of Ollama's API: LMSP requests out, and its answers back."""
