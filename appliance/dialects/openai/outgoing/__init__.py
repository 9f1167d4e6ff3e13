"""The appliance as a client of OpenAI's API: LMSP requests out, and a server's answers back.

Ollama modelled its messages, tools and log-probabilities on these, so its converters share
`turns` and `pieces`.
"""
