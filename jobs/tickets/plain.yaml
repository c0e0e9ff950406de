# The tickets are made up, and their topics are model-labelled.
input: tickets.xlsx
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "Ticket: {{ body }}\nIs it about billing, delivery or account? Answer with one word."
  choices: [billing, delivery, account]
  params: {temperature: 0, max_tokens: 8}
output: ../../out/tickets/plain
