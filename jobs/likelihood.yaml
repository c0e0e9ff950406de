# How likely the model finds each answer after its question, as a log-probability in `score`.
input: data/capitals.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  task: likelihood
  prompt: "The capital of {{ country }} is"
  continuation: " {{ city }}"
output: ../out/likelihood
