// Examples to paste. A model's id is a file's name, so every value is quoted for its language.

const shell = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
// A JSON string is a string in Python too.
const quoted = JSON.stringify;
const QUESTION = "Why is the sky blue?";

export const SNIPPETS = {
  curl: ({ openai, token, model }) => `\
curl ${shell(`${openai}/chat/completions`)} \\
  -H ${shell(`Authorization: Bearer ${token}`)} \\
  -d ${shell(`{"model": ${quoted(model)}, "max_tokens": 100,
       "messages": [{"role": "user", "content": "${QUESTION}"}]}`)}`,

  OpenAI: ({ openai, token, model }) => `\
from openai import OpenAI

client = OpenAI(
    base_url=${quoted(openai)},
    api_key=${quoted(token)},
)
answer = client.responses.create(
    model=${quoted(model)},
    input="${QUESTION}",
    max_output_tokens=100,
)
print(answer.output_text)`,

  Ollama: ({ ollama, token, model }) => `\
from ollama import Client

client = Client(
    ${quoted(ollama)},
    headers={"Authorization": ${quoted(`Bearer ${token}`)}},
)
answer = client.generate(
    ${quoted(model)},
    "${QUESTION}",
    options={"num_predict": 100},
)
print(answer.response)`,

  Variables: ({ openai, token }) => `\
export OPENAI_BASE_URL=${shell(openai)}
export OPENAI_API_KEY=${shell(token)}`,
};

export const LANGUAGES = { curl: "shell", OpenAI: "Python", Ollama: "Python", Variables: "shell" };
