input: ../../out/cascade/reviews.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  prompt: "Is this review positive or negative? Answer with one word.\nReview: {{ review }}"
  choices: [Positive, Negative]
  params: {temperature: 0}
cascade: sentence-transformers/all-MiniLM-L6-v2
output: ../../out/cascade/labels
