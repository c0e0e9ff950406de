# yaml-language-server: $schema=../schemas/job.json
input: data/questions.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "Answer in one sentence. {{ question }}"
  params: {temperature: 0, max_tokens: 96}
engine:
  replicas: 1
  args: {max_model_len: 1024}
output: ../out/quickstart
