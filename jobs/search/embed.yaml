# A vector for each piece of each document.
input:
  path: ../data/handbook
  format: document
  id_column: path
  chunk: {field: text, tokens: 36}
model: sentence-transformers/all-MiniLM-L6-v2
request: {task: embedding}
output: ../../out/search/embed
