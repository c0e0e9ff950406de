# Three repeatable samples for each record, with log probabilities.
input: data/tickets.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "Write a title for this ticket: {{ body }}"
  params:
    n: 3
    temperature: 1
    seed: 7
    stop: ["\n"]
    logprobs: true
    top_logprobs: 2
    max_tokens: 12
output: ../out/sampling
