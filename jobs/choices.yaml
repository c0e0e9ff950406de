# Every answer is one of a list of labels.
input: data/tickets.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "Is this ticket about billing, delivery or something else? {{ body }}"
  choices: [billing, delivery, other]
  params: {temperature: 0, max_tokens: 8}
output: ../out/choices
