# Each replica starts a trtllm-serve of its own on two GPUs.
input: data/tickets.jsonl
model: meta-llama/Llama-3.1-8B-Instruct
request:
  prompt: "Summarise this support ticket: {{ body }}"
  params: {temperature: 0, max_tokens: 128}
engine:
  type: openai
  command: [trtllm-serve, meta-llama/Llama-3.1-8B-Instruct, --tp_size, "2",
            --host, 127.0.0.1, --port, "{port}"]
  resources: {GPU: 2}
  max_concurrency: 256
  start_timeout_s: 1800
limits: {max_gpu_hours: 16}
output: ../out/tensorrt-llm
