# How well each piece answers one question.
input: ../../out/search/embed
model: cross-encoder/ms-marco-MiniLM-L6-v2
request:
  task: score
  query: When do I get my money back?
  prompt: "{{ input.chunk }}"
output: ../../out/search/rerank
