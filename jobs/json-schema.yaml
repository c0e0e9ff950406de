# Every answer is JSON that meets the schema. json_schema may also name a file.
input: data/tickets.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "Classify this support ticket as JSON: {{ body }}"
  json_schema:
    type: object
    properties:
      topic: {enum: [billing, delivery, other]}
      urgent: {type: boolean}
    required: [topic, urgent]
    additionalProperties: false
  params: {temperature: 0, max_tokens: 48}
output: ../out/json-schema
