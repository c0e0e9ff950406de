# A label for each review, with the probability of each.
input: ../data/reviews.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "Review: {{ review }}\nIs this review positive or negative? Answer with one word."
  choices: [Positive, Negative]
  probabilities: true
output: ../../out/review/label
