input: tickets.xlsx
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "Give this ticket a short title: {{ body }}"
  params: {temperature: 0, max_tokens: 24}
limits: {max_tokens: 1000000, max_failed_records: 100}
output: ../../out/tickets/daily
