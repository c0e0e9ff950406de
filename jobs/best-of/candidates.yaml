# Three candidate answers to each question.
input: ../data/prompts.csv
model: HuggingFaceTB/SmolLM2-360M-Instruct
request:
  system: Answer in one short sentence.
  prompt: "{{ question }}"
  params: {n: 3, temperature: 0.8, seed: 1, max_tokens: 120}
engine:  # the judge's, so that the model loads once for both
  args:
    structured_outputs_config: {backend: xgrammar, disable_any_whitespace: true}
output: ../../out/best-of/candidates
