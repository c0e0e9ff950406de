# A record picks an adapter with its model field. Set ADAPTER to an adapter of this model.
input: data/tickets-by-adapter.jsonl
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  adapters:
    support: ${ADAPTER}
request:
  params: {temperature: 0, max_tokens: 8}
output: ../out/lora
