input: data/reviews.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  program: vote:decide
  params: {temperature: 1}
output: ../out/vote
