# Each replica starts a llama.cpp server of its own. Set GGUF to the path of the model's file.
input: data/tickets.jsonl
model: local  # llama.cpp answers to any name
request:
  prompt: "Is this ticket about billing, delivery or something else? {{ body }}"
  choices: [billing, delivery, other]
  params: {temperature: 0, max_tokens: 8}
engine:
  type: openai
  # The slots share the context equally, so each request has 2,048 tokens.
  command: [llama-server, --model, "${GGUF:-model.gguf}", --ctx-size, "8192", --parallel, "4",
            --host, 127.0.0.1, --port, "{port}"]
  max_concurrency: 8
output: ../out/llama-cpp
