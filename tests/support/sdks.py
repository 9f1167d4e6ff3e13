"""The official SDKs, pointed at a live service."""

import httpx2
import ollama
import openai


def openai_client(service, token, *, strict=True):
    """With `strict`, an answer that does not fit the SDK's types raises."""
    return openai.OpenAI(
        base_url=f"{service.url}/v1",
        api_key=token,
        max_retries=0,
        http_client=httpx2.Client(trust_env=False, verify=False, timeout=240),
        _strict_response_validation=strict,
    )


def ollama_client(service, token):
    headers = {"Authorization": f"Bearer {token}"}
    return ollama.Client(service.url, headers=headers, trust_env=False, verify=False)


def says(text):
    return [{"role": "user", "content": text}]
