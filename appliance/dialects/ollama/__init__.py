"""The Ollama API."""

# The release of Ollama whose API is served. Clients parse it as dotted integers and switch
# features on by it.
VERSION = "0.13.0"
