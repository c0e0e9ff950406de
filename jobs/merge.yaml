input: {path: data/handbook, format: document, keep: [path]}
model: HuggingFaceTB/SmolLM2-135M-Instruct
request:
  program: merge:summarise
  params: {temperature: 0, max_tokens: 96}
output: ../out/merge
