input: tickets.xlsx
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: |
    Sort a support ticket. Say billing if it is about money, delivery if it is about a parcel,
    and account if it is about logging in. Answer with one word.
    Ticket: {{ body }}
  choices: [billing, delivery, account]
  params: {temperature: 0, max_tokens: 8}
output: ../../out/tickets/explained
