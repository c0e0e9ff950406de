# A mixture of experts on one node's eight GPUs: each has an eighth of the experts, and its own
# copy of the other layers. This has not been run.
input: data/tickets.jsonl
model: Qwen/Qwen3-235B-A22B-Instruct-2507-FP8
request:
  prompt: "Summarise this support ticket: {{ body }}"
  params: {temperature: 0, max_tokens: 128}
engine:
  replicas: 1
  args: {data_parallel_size: 8, enable_expert_parallel: true, max_model_len: 8192}
limits: {max_gpu_hours: 16}
output: ../out/expert-parallel
