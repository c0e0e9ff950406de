# A mark for each candidate.
input: {path: ../../out/best-of/candidates, each: texts}
model: HuggingFaceTB/SmolLM2-360M-Instruct
request:
  prompt: |
    Question: {{ input.question }}
    Answer: {{ item }}
    How good is the answer? Give it a score out of 5, in JSON.
  json_schema:
    type: object
    properties: {score: {type: integer, enum: [1, 2, 3, 4, 5]}}
    required: [score]
    additionalProperties: false
  params: {temperature: 0, max_tokens: 16}
engine:
  args:  # so small a model would fill its JSON with white space
    structured_outputs_config: {backend: xgrammar, disable_any_whitespace: true}
output: ../../out/best-of/judge
