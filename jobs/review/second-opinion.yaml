# A larger model labels the reviews that the first was unsure of.
input: {path: ../../out/review/label, where: score < 0.7}
model: HuggingFaceTB/SmolLM2-360M-Instruct
request:
  prompt: "Review: {{ input.review }}\nIs this review positive or negative? Answer with one word."
  choices: [Positive, Negative]
  probabilities: true
output: ../../out/review/second-opinion
