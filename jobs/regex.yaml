# Every answer matches a regular expression.
input: data/tickets.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "Rate how urgent this ticket is, out of 5: {{ body }}"
  regex: "[1-5]/5"
  params: {temperature: 0, max_tokens: 8}
output: ../out/regex
