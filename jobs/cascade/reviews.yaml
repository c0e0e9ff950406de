input: ../../out/cascade/reviews.csv
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  task: completion
  prompt: "{{ review }} Rating:"
  choices: [Good, Bad]
  params: {temperature: 0, max_tokens: 4}
cascade: sentence-transformers/all-MiniLM-L6-v2
output: ../../out/cascade/labels
