# One vector for each record, in the embedding column.
input: data/tickets.jsonl
model: sentence-transformers/all-MiniLM-L6-v2
request:
  task: embedding
  prompt: "{{ body }}"
output: ../out/embeddings
