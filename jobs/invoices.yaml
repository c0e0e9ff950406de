input: {path: data/invoices, format: document, keep: [path]}
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "{{ text }}\n\nGive this invoice's currency and total as JSON."
  json_schema:
    type: object
    properties:
      currency: {enum: [EUR, USD, GBP]}
      total: {type: integer, minimum: 0, maximum: 99999}
    required: [currency, total]
    additionalProperties: false
  params: {temperature: 0, max_tokens: 64}
output: ../out/invoices
