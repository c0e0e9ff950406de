# batchgen export jobs/ask-again.yaml training.jsonl --format chat --where answer.passed
input: data/questions.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  program: ask_again:attempt
  params: {temperature: 0, max_tokens: 48}
output: ../out/ask-again
