# Llama 70B on a Ray Serve LLM application that is already running.
input: data/tickets.jsonl
model: llama-70b  # the application's model_id
request:
  prompt: "Summarise this support ticket: {{ body }}"
  params: {temperature: 0, max_tokens: 128}
engine:
  type: openai
  base_url: ${SERVE_URL:-http://127.0.0.1:8000/v1}
  max_concurrency: 256
output: ../out/ray-serve-llm
